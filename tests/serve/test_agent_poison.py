"""In an ordinary run, an episode or a score that cannot be trained is left out and counted."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

from areno.learner.learner import Learner
from areno.trainer import driver
from helpers.commands import lines, succeeds

TWO_ROWS = "--batch-size 2 --n-samples 2"
LONG = """
def run_episode(example, client):
    for letter in "abc" if example["prompt"] == "question 0" else "a":
        ask(client, [user(letter * (SIZE if example["prompt"] == "question 0" else 1))])
    return random.random()
"""


def check_first_row_is_left_out(output, detail):
    samples, (metrics,) = lines("out/samples.jsonl"), lines("out/metrics.jsonl")
    assert [sample.get("detail") for sample in samples] == [detail, detail, None, None]
    assert "rows.jsonl" in output.partition("Warning: a sample of")[2].partition("left out")[0]
    assert 0 < metrics["train/grad_norm"] < 1e3
    assert all(math.isfinite(value) and value < 1e30 for value in metrics.values())
    return metrics


@pytest.mark.parametrize(
    ("own", "flags"),
    [
        ("1e40", ""),
        ("10**40", ""),
        ("[1e40, -1e40]", "--algo ppo --critic-warmup-steps 0"),
        ("[1e308, 1e308]", ""),
        ("[6e8, 6e8]", ""),
    ],
)
def test_an_agents_absurd_score_is_left_out(train_agent, own, flags):
    agent = f"""
def run_episode(example, client):
    ask(client, [user("a")]), ask(client, [user("b")])
    return {own} if example["prompt"] == "question 0" else random.random()
"""
    output = train_agent(agent, f"{TWO_ROWS} {flags}")
    assert check_first_row_is_left_out(output, "ScoreOutOfRange")["rollout/reward_failures"] == 2


@pytest.mark.parametrize(("score", "weight"), [("1e40", ""), ("1e8", "100*")])
def test_a_rewards_absurd_score_is_left_out(project, ckpt, score, weight):
    Path("wild.py").write_text(
        "def reward_fn(record):\n"
        f"    return {score} if record.prompt == 'question 0' else record.metadata['sample_index']"
    )
    output = succeeds(
        f"train --ckpt {ckpt} --dataset-path rows.jsonl --save-path out --reward {weight}wild.py "
        f"{TWO_ROWS} --max-steps 1 --max-new-tokens 4 --no-shuffle --reward-in-process"
    )
    check_first_row_is_left_out(output, "ScoreOutOfRange")


@pytest.mark.parametrize("limit", ["the model's context", "the memory"])
def test_an_oversized_episode_is_left_out_even_with_a_failure_reward(
    train_agent, monkeypatch, limit
):
    def small(*arguments, plan=driver.plan_worker):
        usual = plan(*arguments)
        return replace(usual, longest_row=500, limits=replace(usual.limits, max_tokens=100))

    if limit == "the memory":
        monkeypatch.setattr(driver, "plan_worker", small)
    agent = LONG.replace("SIZE", "200" if limit == "the memory" else "2800")
    output = train_agent(agent, f"{TWO_ROWS} --failure-reward -1")
    assert check_first_row_is_left_out(output, "EpisodeTooLong")["rollout/agent_errors"] == 2
    assert f"{limit} holds" in output


def test_an_episode_that_runs_out_of_memory_is_left_out(train_agent, monkeypatch):
    def cramped(self, rows, *rest, accumulate=Learner.accumulate):
        if any(len(row.tokens) > 900 for row in rows):
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return accumulate(self, rows, *rest)

    monkeypatch.setattr(Learner, "accumulate", cramped)
    output = train_agent(LONG.replace("SIZE", "300"), TWO_ROWS)
    assert check_first_row_is_left_out(output, "OutOfMemory")["rollout/out_of_memory"] == 2
