"""Every family trains and serves with its published chat template."""

import json

import jsonschema
import pytest

from areno.api import RolloutSequence, TrainSequence
from areno.checkpoint.chat import chat_of
from areno.checkpoint.source import Source
from areno.data.examples import Example
from areno.rollout.records import RewardRecords
from areno.rollout.samples import Sample
from helpers import families
from helpers.commands import lines, succeeds, write_rows
from helpers.marks import slow
from helpers.servers import CITY, TOOLS, both_ways, serving

NAMES = [
    "qwen3-moe",
    "qwen3.5",
    "qwen3.5-moe",
    "gemma4-e2b",
    "gemma4-26b",
    "ling3",
    "ling2",
    "minicpm",
]


@pytest.mark.parametrize(
    ("name", "chat_count"),
    [("qwen3.5", 30), ("gemma4-e2b", 30), ("ling3", 30), *(slow(name, None) for name in NAMES)],
)
def test_a_family_trains_and_serves_with_its_real_template(
    project, family, shared, name, chat_count
):
    folder = families.with_real_template(family(name, True), project / "model", name, shared)
    algo = "--algo ppo --critic-warmup-steps 0" if name in ("ling3", "gemma4-26b") else ""
    succeeds(
        f"run recipe.toml --ckpt {folder} --max-steps 2 --max-new-tokens 12 "
        f"--reward-in-process {algo}"
    )
    assert max(line["train/logprob_gap_max"] for line in lines("out/metrics.jsonl")) < 1e-4
    chats = json.loads((shared / "sft/glaive_toolcall_en_demo.json").read_text())
    write_rows("chats.jsonl", chats[:chat_count])  # None takes them all
    tools = "chats.jsonl --max-context-len 2500"
    succeeds(
        f"train --algo sft --ckpt {folder} --dataset-path {tools} --max-steps 1 --batch-size 1"
    )
    with serving("out", disable_thinking=True) as client:
        options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        for choice in both_ways(
            client, n=3, max_tokens=600, logit_bias={2: -100}, **options
        ).choices:
            (call,) = choice.message.tool_calls
            jsonschema.validate(json.loads(call.function.arguments), CITY)


@pytest.mark.parametrize(
    ("name", "said", "reply"),
    [
        ("qwen3.5", "maybe 5", ""),  # the template opens the reasoning
        ("qwen3.5", "maybe 5</think>\n6<|im_end|>", "6"),
        ("qwen3-moe", "<think>maybe 5", ""),
        ("qwen3-moe", "6", "6"),
        ("gemma4-e2b", "<|channel>thought\nmaybe 5", ""),
        ("gemma4-e2b", "<|channel>thought\nmaybe 5<channel|>6<turn|>", "6"),
    ],
)
def test_rewards_read_the_reply_and_no_reasoning(family, shared, tmp_path, name, said, reply):
    folder = families.with_real_template(family(name), tmp_path / "model", name, shared)
    chat = chat_of(Source(folder), enable_thinking=True)
    tokens = chat.encode(said)
    response = RolloutSequence(
        resp_tokens=tokens,
        resp_logprobs=[0] * len(tokens),
        text=chat.sampled_text(tokens),
    )
    example = Example({"prompt": "q"}, 0, "", [TrainSequence(tokens=chat.encode_prompt("q"))])
    (record,) = RewardRecords(chat).of([Sample(example, 0, response)])
    assert record.reply == reply
