"""Rollout runs ahead of training, within the limit on staleness."""

import shutil
from pathlib import Path

import pytest

from helpers.commands import lines, succeeds
from helpers.marks import also_spawned, slow


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "--world-size 2 --rollout-devices 1",
        slow("--world-size 4 --tp-size 2 --rollout-devices 2"),
    ],
)
def test_rollout_runs_ahead_within_its_limit_learns_and_resumes(project, layout):
    run = f"run recipe.toml --reward-in-process --algo grpo --max-staleness 1 --resume {layout}"
    succeeds(f"{run} --max-steps 5")
    succeeds(f"{run} --max-steps 24")
    metrics = lines("out/metrics.jsonl")
    ages = [line["rollout/stale_updates_max"] for line in metrics]
    assert (max(ages), ages[5]) == (1, 0) and metrics[5]["train/logprob_gap_max"] < 1e-4
    assert metrics[0]["rollout/rewards_mean"] < 0.4 < 0.8 < metrics[-1]["rollout/rewards_mean"]
    prompts = [line["prompt"] for line in lines("out/samples.jsonl")][::8]
    assert all(len(set(prompts[start : start + 10])) == 10 for start in range(0, 80, 10))


@also_spawned
def test_an_episode_carries_over_an_update(project, byte_ckpt):
    Path("agent.py").write_text(
        """
import os, random, time
def run_episode(example, client):
    def ask():
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "q"}])
    ask()
    open(example["prompt"], "w")
    awaited = "question 1" if example["prompt"] == "question 0" else "out/step_000001"
    while not os.path.exists(awaited):
        time.sleep(0.01)
    ask()
    return random.random()
"""
    )
    succeeds(
        f"train --ckpt {byte_ckpt} --dataset-path rows.jsonl --agent-fn agent.py --save-path out "
        "--no-shuffle --batch-size 1 --n-samples 2 --max-new-tokens 2 "
        "--max-steps 2 --save-interval 1 --max-staleness 1"
    )
    assert [line["rollout/stale_updates_max"] for line in lines("out/metrics.jsonl")] == [0, 1]


@pytest.mark.parametrize("resumed_batch_size", [2, 3])
def test_a_slow_group_is_overtaken_and_trained_once_across_a_resume(
    project, byte_ckpt, resumed_batch_size
):
    Path("agent.py").write_text(
        """
import os, random, time
def run_episode(example, client):
    client.chat.completions.create(model="m", messages=[{"role": "user", "content": "q"}])
    while example["prompt"] == "question 0" and not os.path.exists("out/step_000001"):
        time.sleep(0.01)
    return random.random()
"""
    )
    run = (
        f"train --ckpt {byte_ckpt} --dataset-path rows.jsonl --agent-fn agent.py --save-path out "
        "--no-shuffle --n-samples 2 --max-new-tokens 2 --epochs 1 --save-interval 1 "
        "--keep-checkpoints 0 --max-staleness 1 --resume --batch-size"
    )

    def rows_by_step():
        return [(line["step"], line["row"]) for line in lines("out/samples.jsonl")][::2]

    succeeds(f"{run} 2")
    assert (2, 0) in rows_by_step() and sorted(row for _, row in rows_by_step()) == [*range(10)]
    assert max(line["rollout/stale_updates_max"] for line in lines("out/metrics.jsonl")) == 1
    for step in range(2, 6):
        shutil.rmtree(f"out/step_00000{step}")
    succeeds(f"{run} {resumed_batch_size}")
    assert (1, 0) not in rows_by_step() and sorted(row for _, row in rows_by_step()) == [*range(10)]


def test_a_group_with_a_slow_reward_is_overtaken(project):
    Path("waits.py").write_text(
        """
import os, random, time
def reward_fn(record):
    is_held = record.prompt == "question 0" and record.metadata.get("total_steps")
    while is_held and not os.path.exists("out/step_000001"):
        time.sleep(0.01)
    return random.random()
"""
    )
    succeeds(
        "run recipe.toml --reward waits.py --reward-workers 3 --no-shuffle --batch-size 1 "
        "--n-samples 2 --max-steps 2 --save-interval 1 --max-staleness 1"
    )
    assert [line["row"] for line in lines("out/samples.jsonl")] == [1, 1, 0, 0]
