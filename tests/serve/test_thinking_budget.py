"""Anthropic's `budget_tokens` ends the reasoning, with a token that is never trained."""

import pytest
import torch

from areno_serve.decoding.thinking_budget import ThinkingBudget
from areno_serve.decoding.vocabulary import Vocabulary
from helpers import templates
from helpers.commands import lines
from helpers.episodes import trained_text
from helpers.servers import CITY, HELLO, TOKENIZER, anthropic_client, serving

START, END = TOKENIZER.convert_tokens_to_ids(["<think>", "</think>"])
OPENS_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.reasoning_content %}<think>"
    "{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)


def ask(client, budget, max_tokens, bias, messages=HELLO, **options):
    thinking = {"type": "enabled", "budget_tokens": budget}
    options |= {"max_tokens": max_tokens, "extra_body": {"logit_bias": bias, "seed": 1}}
    create = anthropic_client(client).messages.create
    return create(model="m", messages=messages, thinking=thinking, **options).content


@pytest.mark.parametrize("budget", [1, 7])
def test_a_model_that_would_think_for_ever_answers_after_its_budget(byte_ckpt, tmp_path, budget):
    (template := tmp_path / "opens.jinja").write_text(OPENS_REASONING)
    with serving(byte_ckpt, chat_template=template) as client:
        thought, answer = ask(client, budget, 12, {TOKENIZER.encode("x")[0]: 100})
    assert (thought.thinking, answer.text) == ("x" * budget, "x" * (11 - budget))


def test_a_forced_call_follows_reasoning_that_the_model_opened_and_the_budget_closed(client):
    tools = {"tools": [{"name": "f", "input_schema": CITY}], "tool_choice": {"type": "any"}}
    tools["tool_choice"]["disable_parallel_tool_use"] = True
    thought, call = ask(client, 3, 99, {START: 100}, **tools)
    assert thought.thinking == "<think>" * 3 and call.input["city"] in ("Oslo", "Rome")


@pytest.mark.parametrize(
    ("markers", "may_reopen", "text", "expected"),
    [
        (("[T]", "[/T]"), False, " \n[T]abcdefghijkl", " \n[T]abcde[/T]jkl"),
        (("[T]", "[/T]"), False, "[T]a[/T]bcdefghi", "[T]a[/T]bcdefghi"),
        (("[T]", "[/T]"), False, "[T]abc[/T]defghi", "[T]abc[/[/T]fghi"),
        (("[T]", "[/T]"), False, "a[T]bcdefghijklm", "a[T]bcdefghijklm"),
        (("[T]", ";"), True, "[T]ab;c[T]defghi", "[T]ab;c[T]de;ghi"),
    ],
)
def test_markers_of_several_tokens_are_followed(markers, may_reopen, text, expected):
    chat = templates.chat_for("qwen3")
    vocabulary = Vocabulary(chat, len(chat.tokenizer))
    budget = ThinkingBudget(5, markers, chat.encode(markers[1]), vocabulary, False, may_reopen)
    tokens = []
    for (wanted,) in map(chat.encode, text):
        shifts = torch.zeros(vocabulary.size)
        tokens.append(int(shifts.argmax()) if budget.adjust(shifts) else wanted)
        budget.accept(tokens[-1])
    assert chat.decode(tokens) == expected


def test_the_forced_end_is_not_trained_and_the_other_tokens_are(train_agent, trained, tmp_path):
    (tmp_path / "opens.jinja").write_text(OPENS_REASONING)
    agent = """
def run_episode(example, client):
    thinking = {"type": "enabled", "budget_tokens": 3}
    body = {"messages": [user("q")], "thinking": thinking, "ignore_eos": True}
    client.post("/messages", cast_to=object, body=body)
    return random.random()
"""
    train_agent(agent, "--chat-template opens.jinja")
    assert lines("out/metrics.jsonl")[0]["train/logprob_gap_max"] == 0.0 and len(trained) == 2
    for row in trained:
        assert row.tokens[-3] == END and "</think>" not in trained_text(row)
        assert row.loss_mask[-6:] == [True, True, True, False, True, True]
