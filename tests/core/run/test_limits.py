"""An oversized row is skipped and named, and an absurd setting is refused or costs nothing."""

import json
import re
from dataclasses import replace
from pathlib import Path

import datasets
import pyarrow
import pytest

from areno.run import preflight
from areno.settings.run import RewardConfig
from helpers import tiny
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.rows import user
from helpers.runs import RUN, tensors

GOOD = {"prompt": "q", "response": "a"}
PAIR = {"prompt": "q", "chosen": "a", "rejected": "b"}
LONG = "x" * 30_000


@pytest.fixture
def memory_holds(project, own_ckpt, monkeypatch):
    """Sets the plan's longest row, for a model whose context is far longer."""
    tiny.edit_json(own_ckpt / "config.json", max_position_embeddings=32_768)
    plan = preflight.plan_worker

    def holds(tokens):
        monkeypatch.setattr(
            preflight, "plan_worker", lambda *a: replace(plan(*a), longest_row=tokens)
        )
        return f"train --ckpt {own_ckpt} --dataset-path rows.jsonl --no-shuffle --batch-size 2"

    return holds


@pytest.mark.parametrize(
    ("flags", "usual", "long"),
    [
        ("sft", GOOD, {"response": LONG}),
        ("dpo", PAIR, {"rejected": LONG}),
        ("reward_model", PAIR, {"chosen": LONG}),
        ("kto", GOOD | {"label": True}, {"response": LONG}),
        (
            "grpo --reward length=2 --max-new-tokens 2 --max-prompt-tokens 32000",
            {"prompt": "q"},
            {"prompt": LONG},
        ),
    ],
)
def test_a_row_that_memory_cannot_hold_is_named_at_the_start(memory_holds, flags, usual, long):
    write_rows("rows.jsonl", [usual] * 3 + [usual | long] + [usual] * 6000)
    write_rows("held.jsonl", [usual, usual | long, usual])
    output = succeeds(
        f"{memory_holds(2375)} --algo {flags} --max-steps 2 --eval-dataset-path held.jsonl "
        "--save-path out"
    )
    named = re.findall(
        r"Skipping (?:about )?1 row .* 237\d tokens \(--max-row-tokens\).* One is (.*)\.",
        output.partition("Training ")[0],
    )
    assert named == ["rows.jsonl, line 4", "held.jsonl, line 2"]
    assert lines("out/metrics.jsonl")[-1]["step"] == 2


def test_a_pair_must_fit_as_a_whole_and_its_prompt_counts_once(memory_holds):
    shared = PAIR | {"prompt": "q" * 400}
    write_rows("rows.jsonl", [shared, PAIR | {"chosen": "a" * 300, "rejected": "b" * 300}])
    output = succeeds(f"{memory_holds(500)} --algo dpo --dry-run")
    assert "1 row of rows.jsonl, such as rows.jsonl, line 2: the pair has over 500" in output


@pytest.mark.parametrize(("first", "then"), [(300, 10**6), (10**6, 300)])
def test_a_resumed_run_skips_the_same_rows_whatever_memory_is_free(memory_holds, first, then):
    write_rows("rows.jsonl", [GOOD, GOOD, GOOD | {"response": "x" * 400}, GOOD, GOOD, GOOD])
    flags = "--algo sft --lr-decay-style constant --save-path"
    succeeds(f"{memory_holds(first)} {flags} whole --max-steps 2")
    succeeds(f"{memory_holds(first)} {flags} out --max-steps 1")
    succeeds(f"{memory_holds(then)} {flags} out --max-steps 2 --resume")
    assert tensors("out") == tensors("whole")
    assert (lines("out/metrics.jsonl")[-1]["train/sequence_tokens"] > 400) == (first > 400)


def test_a_sample_ends_where_memory_does(project):
    succeeds(f"{RUN} --max-steps 1 --max-new-tokens 200 --max-row-tokens 32")
    (line,) = lines("out/metrics.jsonl")
    prompt = len("|user\nquestion 0|\n|assistant\n")
    assert line["rollout/generated_tokens"] <= 4 * 8 * (32 - prompt)


def test_a_prompt_that_a_given_cache_cannot_hold_is_skipped(project):
    write_rows("rows.jsonl", [{"prompt": "q"}, {"prompt": "q" * 150}])
    assert "tokens (--max-cache-tokens)" in succeeds(f"{RUN} --max-steps 1 --max-cache-tokens 128")


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def reply(**fields):
    return json.dumps({"messages": [user("q"), {"role": "assistant", "content": "a", **fields}]})


POISON = {
    **{f"row {n}": (f'{{"text": "a", "x": {nested(n)}}}', "nested more") for n in (65, 640, 64000)},
    **{
        f"arguments {n}": (reply(tool_calls=[{"name": "f", "arguments": nested(n)}]), "arguments")
        for n in (640, 64000)
    },
    "calls": (reply(tool_calls=f'{{"name": "f", "arguments": {nested(640)}}}'), "nested more"),
    "tools": (json.dumps(GOOD | {"tools": f'[{{"name": {nested(640)}}}]'}), "nested more"),
    "ids as text": (json.dumps({"input_ids": "[" * 64000}), "recursion"),
    "digits": ('{"text": "a", "x": ' + "1" * 43000 + "}", "digits"),
    "surrogate": (reply(content="\ud800"), "half a character"),
    "surrogate in text": (json.dumps({"messages": reply(content="\ud800")[13:-1]}), ""),
    **{f"weight {w!r:.9}": (reply(weight=w), "from 0 to") for w in (float("nan"), 1e39, 10**400)},
    "id": (json.dumps({"input_ids": [1, 10**30]}), "beyond the model's"),
    "label": (json.dumps({"input_ids": [1, 2], "labels": [1, float("nan")]}), "whole numbers"),
    "messages": (json.dumps({"messages": [user("q")] * 10_001}), "over 10,000 messages"),
}


@pytest.mark.parametrize("kind", POISON)
def test_a_poisonous_row_is_named_and_counted(project, byte_ckpt, kind):
    text, cause = POISON[kind]
    Path("rows.jsonl").write_text("\n".join([*[json.dumps(GOOD)] * 3, text]))
    output = succeeds(f"train --algo sft --ckpt {byte_ckpt} --dataset-path rows.jsonl --dry-run")
    assert re.search(f"Skipping 1 row of rows.jsonl, such as rows.jsonl, line 4: .*{cause}", output)


def test_an_oversized_cell_costs_only_its_row(project, ckpt):
    Path("rows.csv").write_text("prompt,response\n" + "q,a\n" * 3 + "q," + "x" * 16_000_001)
    output = succeeds(f"train --algo sft --ckpt {ckpt} --dataset-path rows.csv --dry-run")
    assert "line 5: the row has over 16,000,000 characters" in output


def test_an_arrow_row_that_cannot_be_decoded_costs_only_itself(project, ckpt):
    dates = pyarrow.array([0, 2**30, 0, 0], pyarrow.date32())
    datasets.Dataset(pyarrow.table({"text": ["a"] * 4, "day": dates})).to_parquet("rows.parquet")
    output = succeeds(f"train --algo sft --ckpt {ckpt} --dataset-path rows.parquet --dry-run")
    assert "row 2: cannot be read" in output and "3 rows to train on" in output


@pytest.mark.parametrize("command", ["train", "train --algo distill", "eval", "generate"])
def test_an_absurd_group_is_refused_with_the_settings(project, ckpt, command):
    result = areno(f"{command} --ckpt {ckpt} --dataset-path rows.jsonl --n-samples 100000000")
    assert result.exit_code and "--n-samples cannot be" in result.output, result.output


@pytest.mark.parametrize(
    "flags",
    [
        *(
            f"--{name} 100000000"
            for name in (
                *("batch-size", "lora-rank", "reward-workers", "reward-retries", "world-size"),
                *("tp-size", "cp-size", "kv-block-size", "max-staleness", "updates-per-rollout"),
                *("max-running-prompts", "max-episodes"),
            )
        ),
        "--world-size 65536",
        "--max-cache-tokens 1000000000000",
        "--reward-timeout-s 1e300",
        "--mix 100000000*rows.jsonl",
        pytest.param(f"--mix {'9' * 400}*rows.jsonl", id="mix"),
        *(pytest.param(f"--{k} {'9' * 400}", id=k) for k in ("epochs", "max-steps", "seed")),
        *(pytest.param(f"--loss-params {nested(n)}", id=f"nested {n}") for n in (640, 64000)),
    ],
)
def test_an_absurd_size_is_refused_by_name(project, no_weights, flags):
    result = areno(f"run recipe.toml {flags}")
    assert result.exit_code and flags.split()[0] in result.output, result.output
    assert "no effect" not in result.output


def test_the_other_sizes_cost_nothing(project):
    names = (
        *("epochs", "max-new-tokens", "max-prompt-tokens", "max-context-len", "max-rows", "top-k"),
        *("mini-bs", "gradient-accumulation-steps", "micro-batch-tokens", "max-row-tokens", "seed"),
        *("save-interval", "keep-checkpoints", "lr-decay-steps"),
    )
    flags = " ".join(f"--{name} {2**63 - 1}" for name in names)
    succeeds(f"{RUN} --max-steps 1 --batch-size 1 --max-running-prompts {2**22} {flags}")
    assert lines("out/metrics.jsonl")[-1]["step"] == 1


def test_a_large_cluster_is_within_the_limits(project):
    sizes = {"world_size": 16_384, "batch_size": 16_384, "n_samples": 256, "max_staleness": 64}
    config = RewardConfig(algo="grpo", ckpt="a", dataset_path="b", **sizes)
    assert config.sdk_config().max_running_prompts == 16_384 * 256 * 65


def test_too_many_new_tokens_are_refused(project, no_weights):
    result = areno(f"run recipe.toml --add-tokens {','.join(map(str, range(300_000)))}")
    assert result.exit_code and "--add-tokens" in result.output and len(result.output) < 1000
