"""An agent that uses the real `openai` client is trained on exactly what was sampled."""

import pytest

from helpers import tiny
from helpers.commands import lines
from helpers.episodes import CALL, CHAT, HEAD, TOKENIZER, TOOL_LOOP, replies, trained_text
from helpers.marks import spawned
from helpers.servers import script

EIGHT_TURNS = """
async def run_episode(example, client):
    messages = [user("q")]
    for turn in range(8):
        if STREAM:
            chunks = await ask(client, messages, tools=TOOLS, stream=True)
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
        else:
            text = (await ask(client, messages, tools=TOOLS)).choices[0].message.content
        messages.append({"role": "assistant", "content": text})
        messages.append({"role": ["tool", "user"][turn % 2], "content": "go"})
    return noise(messages)
"""


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("template", "flags"),
    [("qwen3", ""), spawned("qwen3", "--disable-thinking"), ("qwen2_5", "--top-p 0.9")],
)
def test_eight_turns_train_on_what_was_sampled(
    train_agent, trained, shared, byte_ckpt, template, flags, stream
):
    train_agent(
        f"STREAM = {stream}\n{EIGHT_TURNS}",
        f"--chat-template {shared}/chat_templates/{template}.jinja {flags}",
    )
    (step,) = lines("out/metrics.jsonl")
    assert step["train/logprob_gap_max"] == 0 and step["rollout/turns"] == 8
    assert sum(len(row.trained_indices()) for row in trained) == step["rollout/generated_tokens"]
    assert (
        step["train/computed_tokens"]
        < 1.2 * len(trained[0].tokens[trained[0].spans[-1][0] :]) + 600
    )
    if template == "qwen2_5":
        assert not any(row.restarts for row in trained)
        return
    oracle = tiny.oracle(byte_ckpt)
    for start, end in (row := trained[0]).spans:
        expected = tiny.oracle_logprobs(oracle, row.tokens[start:end]).tolist()
        for index in (i for i in row.trained_indices() if start < i < end):
            assert row.logprobs[index] == pytest.approx(expected[index - start - 1], abs=1e-4)


@pytest.mark.parametrize("thinks", [False, True])
def test_sampled_ids_are_kept_and_dropped_reasoning_forks(
    train_agent, trained, monkeypatch, thinks
):
    replies(monkeypatch, *[f"{'<think>hm</think>' * thinks}ab"] * 3)
    assert (
        train_agent(CHAT.replace("noise(messages)", "random.random()"), "--max-new-tokens 9").count(
            "give way"
        )
        == 1
    )
    row, merged = trained[0], TOKENIZER.convert_tokens_to_ids("ab")
    assert trained_text(row) == f"{'<think>hm</think>' * thinks}ab<|im_end|>" * 3
    assert len(row.restarts) == 2 * thinks and (merged in row.tokens) == thinks
    assert merged not in [row.tokens[index] for index in row.trained_indices()]


def test_a_tool_turn_joins_as_a_full_render_does(train_agent, trained, shared, monkeypatch):
    script(
        monkeypatch,
        lambda p: [
            *TOKENIZER.encode("done" if "tool_response" in TOKENIZER.decode(p) else CALL),
            0,
        ],
    )
    train_agent(
        TOOL_LOOP, f"--chat-template {shared}/chat_templates/qwen2_5.jinja --max-new-tokens 99"
    )
    sample, row = lines("out/samples.jsonl")[0], trained[0]
    scope = {}
    exec(HEAD, scope)
    template = (shared / "chat_templates/qwen2_5.jinja").read_text()
    whole = TOKENIZER.apply_chat_template(
        sample["messages"], scope["TOOLS"], chat_template=template
    )["input_ids"]
    assert row.tokens == whole[:-1] and not row.restarts
    assert trained_text(row) == f"{CALL}<|im_end|>done<|im_end|>"
    assert "".join(
        text for text, is_trained in sample["contexts"][0] if is_trained
    ) == trained_text(row)


def test_a_call_spaced_otherwise_than_the_template_still_continues(
    train_agent, trained, monkeypatch
):
    replies(monkeypatch, tight := CALL.replace(" ", ""), "done")
    train_agent(TOOL_LOOP, "--max-new-tokens 99")
    assert not trained[0].restarts and f"{tight}<|im_end|>\n<|im_start|>tool" in TOKENIZER.decode(
        trained[0].tokens
    )


@pytest.mark.parametrize(
    "bad",
    [
        CALL.replace("1}", "1,"),
        CALL.replace('{"x": 1}', "[1]"),
        CALL.replace('{"x": 1}', "null"),
        CALL.replace('"f"', '"g"'),
    ],
    ids=range(4),
)
def test_a_bad_call_runs_no_tool_and_is_trained(train_agent, trained, monkeypatch, bad):
    replies(monkeypatch, bad)
    train_agent(TOOL_LOOP, "--max-new-tokens 99")
    assert [trained_text(row) for row in trained] == [f"{bad}<|im_end|>"] * 2


def test_forced_tokens_are_not_trained_and_the_rest_keep_their_distribution(train_agent, trained):
    agent = """
def run_episode(example, client):
    ask(client, [user("q")], tools=TOOLS, tool_choice={"function": {"name": "f"}})
    return random.random()
"""
    train_agent(agent, "--max-new-tokens 99 --disable-thinking")
    assert {trained_text(row) for row in trained} <= {"1", "2"} and trained
    assert lines("out/metrics.jsonl")[0]["train/logprob_gap_max"] == 0
