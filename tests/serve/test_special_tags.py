"""Wherever a reply is read, it lacks only its end and padding tokens. Special tags stay."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import areno
from areno.api import SamplingParams
from areno.cli.main import main
from helpers import templates, tiny
from helpers.commands import lines, succeeds
from helpers.episodes import HEAD
from helpers.servers import HELLO, anthropic_client, both_ways, script, serving

ROWS = templates.FAULTS / "special_tags_hidden.jsonl"
REPLY = "<ans>1</ans>"
REWARDS = f"""
def of_record(record):
    return record.final_answer == record.reply == record.messages[-1]["content"] == {REPLY!r}
def of_trl(completions, **_):
    return [completion[0]["content"] == {REPLY!r} for completion in completions]
"""
AGENT = f"""
def run_episode(example, client):
    return float(ask(client, [user("q")]).choices[0].message.content == {REPLY!r})
"""


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.add_tokens(["<ans>", "</ans>"], special_tokens=True)
    return tokenizer


@pytest.fixture(scope="module")
def tagged(tmp_path_factory, tokenizer):
    folder = tiny.save_bytes(tmp_path_factory.mktemp("tagged"))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def prompts(monkeypatch, tokenizer):
    """Makes every reply the tagged one, padded and ended, and gives the list of their prompts."""
    seen, tokens = [], tokenizer.encode("<ans>1<pad></ans><|im_end|>")
    script(monkeypatch, lambda prompt: seen.append(prompt) or tokens)
    return seen


def test_special_tags_hidden_reach_rewards_the_log_eval_and_generate(project, tagged, prompts):
    Path("tags.py").write_text(REWARDS)
    inputs = f"--ckpt {tagged} --dataset-path {ROWS} --max-new-tokens 9"
    rewards = "--reward tags.py:of_record --reward tags.py:of_trl --reward exact_match"
    succeeds(f"train {inputs} {rewards} --algo grpo --max-steps 1 --n-samples 2 --save-path out")
    assert {(s["completion"], s["reward"]) for s in lines("out/samples.jsonl")} == {(REPLY, 3)}
    said = succeeds(f"eval {inputs} --reward tags.py:of_record --json")
    assert json.loads(said[said.index("{") :])["rewards_mean"] == 1
    succeeds(f"generate {inputs} --output replies.jsonl")
    assert [row["response"] for row in lines("replies.jsonl")] == [REPLY] * 4


def test_chat_shows_the_tags_and_keeps_them_in_its_history(tagged, prompts, tokenizer):
    result = CliRunner().invoke(main, ["chat", "--ckpt", str(tagged)], input="a\nb\n")
    assert result.stdout.splitlines() == [REPLY] * 2
    assert tokenizer.convert_tokens_to_ids("<ans>") in prompts[1]


def test_every_route_keeps_the_tags_unless_it_is_told_to_skip_them(tagged, prompts):
    with serving(tagged) as client:
        assert both_ways(client).choices[0].message.content == REPLY
        assert client.responses.create(model="m", input="q").output_text == REPLY
        reply = anthropic_client(client).messages.create(model="m", max_tokens=9, messages=HELLO)
        assert reply.content[0].text == REPLY
        for skips, text in {None: REPLY, True: "1", False: "<ans>1<pad></ans>"}.items():
            body = {"skip_special_tokens": skips}
            reply = client.completions.create(model="m", prompt="q", extra_body=body)
            assert reply.choices[0].text == text


def test_an_agent_and_its_rewards_see_the_tags(project, tagged, prompts):
    Path("agent.py").write_text(HEAD + AGENT)
    Path("tags.py").write_text(REWARDS)
    run = f"train --ckpt {tagged} --dataset-path rows.jsonl --agent-fn agent.py --save-path out"
    succeeds(f"{run} --reward tags.py:of_record --max-steps 1 --batch-size 1 --n-samples 2")
    assert {(s["completion"], s["reward"]) for s in lines("out/samples.jsonl")} == {(REPLY, 2)}


def test_a_program_gets_the_tags_unless_it_skips_them(tagged, prompts):
    texts = {REPLY: {}, "1": {"skip_special_tokens": True}}
    with areno.Trainer(1, tagged) as trainer:
        for text, options in texts.items():
            with trainer.rollout_session(sampling_params=(params := SamplingParams(**options))):
                (result,) = trainer.rollout_token_batch([[9, 10]], 1, params)
            assert result.sequences[0].text == text


def test_a_tag_that_the_system_prompt_names_is_trained_as_its_token(project, tagged):
    said = succeeds(
        f"train --algo sft --ckpt {tagged} --dataset-path {ROWS} --dry-run --system-prompt "
        "Use<ans></ans>"
    )
    assert "plain text" not in said and templates.trained_in(said)[0] == [f"{REPLY}<|im_end|>"]


def test_markup_that_the_template_puts_around_a_reply_is_not_its_content(tmp_path, monkeypatch):
    tokenizer = templates.tokenizer_for("cohere2")
    script(monkeypatch, lambda _: tokenizer.encode("1<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"))
    with serving(templates.save(tmp_path, "cohere2")) as client:
        assert both_ways(client).choices[0].message.content == "1"
