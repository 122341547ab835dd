"""Rewards of every form are weighted and added, and a faulty one is contained."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from areno.engine.rollouts import Rollouts
from areno.trainer import driver
from helpers.commands import areno, lines, succeeds

pytestmark = pytest.mark.spawns

ONE_GROUP = "run recipe.toml --max-steps 1 --batch-size 1 --n-samples 4 --no-shuffle"


def reward(text):
    Path("reward.py").write_text(text)


def rewards():
    return [line["reward"] for line in lines("out/samples.jsonl")]


def test_terms_are_weighted_added_and_logged(project):
    reward("async def reward_fn(row, texts): return [1, 2, 3, 4]\ndef other(r): return 10")
    succeeds(f"{ONE_GROUP} --reward -0.5*reward.py:other --reward 1e2*length=9")
    assert rewards() == [96, 97, 98, 99]
    (step,) = lines("out/metrics.jsonl")
    assert [step[f"rollout/reward/{n}"] for n in ("reward", "other", "length")] == [2.5, 10, 1]


def test_a_recipes_rewards_are_beside_it(project, monkeypatch):
    Path("schema.json").write_text('{"type": "string"}')
    with Path("recipe.toml").open("a") as file:
        file.write('reward = ["2*reward.py", "json_schema=schema.json"]')
    monkeypatch.chdir("/")
    assert "0.75 (reward 0.25, reward_2 0.25, schema" in succeeds(
        f"run {project}/recipe.toml --dry-run"
    ).replace("json_", "")


@pytest.mark.parametrize(
    "bad", ["None", "float('nan')", "float('inf')", "1 / 0", "'yes'", "os._exit(1)"]
)
def test_an_unscored_sample_is_excluded_and_counted(project, monkeypatch, bad):
    reward(
        "import os\ndef reward_fn(r):\n    n = r.metadata['sample_index']\n"
        f"    return {bad} if n == 1 else [1, 0, 0, 1][n]"
    )
    trained, train = [], driver.Driver.train
    monkeypatch.setattr(driver.Driver, "train", lambda *a: trained.extend(a[2]) or train(*a))
    assert "line 1 is left out" in succeeds(f"{ONE_GROUP} --algo dr_grpo")
    assert [row.advantages[-1] for row in trained] == pytest.approx([1 / 3, -2 / 3, 1 / 3])
    assert rewards() == [1, None, 0, 1]
    assert lines("out/metrics.jsonl")[0]["rollout/reward_failures"] == 1


STUCK = """
import os, signal, subprocess
def reward_fn(record):
    if record.final_answer != "The answer is 1." and record.metadata["sample_index"] < 3:
        child = subprocess.Popen(["sleep", "600"])
        print(os.getpid(), child.pid, file=open("pids", "a"), flush=True)
        while True:
            pass
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.alarm(5)
    signal.alarm(0)
    return 0
"""


def survivors(wait=10):
    pids = [int(pid) for pid in Path("pids").read_text().split()]
    deadline = time.monotonic() + wait
    while True:
        running = [p for p in psutil.process_iter(["status"]) if p.pid in pids]
        running = [p for p in running if p.info["status"] != psutil.STATUS_ZOMBIE]
        if not running or time.monotonic() > deadline:
            return running
        time.sleep(0.1)


def test_stuck_workers_are_killed_and_replaced(project):
    reward(STUCK)
    succeeds(f"{ONE_GROUP} --n-samples 7 --reward-workers 2 --reward-timeout-s 1")
    assert rewards() == [None] * 3 + [0] * 4
    (step,) = lines("out/metrics.jsonl")
    assert (step["rollout/reward_timeouts"], step["rollout/reward_errors"]) == (3, 0)
    assert len(Path("pids").read_text().split()) == 6 and not survivors()


def test_workers_do_not_outlive_a_killed_run(project):
    reward(STUCK)
    process = subprocess.Popen(
        [sys.executable, "-m", "areno", *ONE_GROUP.split()], stderr=subprocess.DEVNULL
    )
    while not (Path("pids").exists() and Path("pids").read_text()):
        assert process.poll() is None
        time.sleep(0.1)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert not survivors()


def test_a_groups_async_calls_run_together_and_time_out_alone(project):
    reward(
        "import asyncio\nall_here = asyncio.Barrier(4)\nasync def reward_fn(r):\n"
        "    await all_here.wait()\n"
        "    await asyncio.sleep(600 * (r.metadata['sample_index'] == 2 and r.logprobs[-1] < 0))\n"
        "    return 1"
    )
    succeeds(f"{ONE_GROUP} --reward-timeout-s 1")
    assert rewards() == [1, 1, None, 1]


def test_a_group_is_scored_while_others_are_still_sampled(project, monkeypatch):
    reward("def reward_fn(r):\n    if r.logprobs[-1]: open('scored', 'w')\n    return 0")
    ended = Rollouts.ended

    def waiting(rollouts):
        for group in ended(rollouts):
            yield group
            deadline = time.monotonic() + 30
            while not Path("scored").exists():
                assert time.monotonic() < deadline

    monkeypatch.setattr(Rollouts, "ended", waiting)
    succeeds(f"{ONE_GROUP} --batch-size 2 --max-new-tokens 1")


@pytest.mark.parametrize("flag", ["", "--reward-in-process"])
def test_a_reward_runs_in_the_main_process_only_on_request(project, flag):
    reward(f"import os\ndef reward_fn(r): return os.getpid() == {os.getpid()}")
    succeeds(f"{ONE_GROUP} {flag}")
    assert rewards() == [bool(flag)] * 4


def test_when_most_fail_the_run_stops_with_the_traceback_and_keeps_its_steps(project):
    reward("def reward_fn(r):\n    return 1 / (r.metadata.get('steps_done', 0) < 9)")
    result = areno("run recipe.toml")
    assert result.exit_code == 1
    error = result.output.partition("Error: 80 of the last 128 samples")[2]
    assert 'reward.py", line 2' in error and "ZeroDivisionError" in error
    assert Path("out/final").readlink() == Path("step_000011")


def test_a_reward_that_scores_nothing_is_no_success(project):
    reward("def reward_fn(record): pass")
    result = areno("run recipe.toml --max-steps 1")
    assert result.exit_code == 1 and "32 of the last 32 samples" in result.output


def test_functions_written_for_trl_run_unchanged(project):
    reward(
        """
from trl.rewards import get_soft_overlong_punishment
reward_fn = get_soft_overlong_punishment(max_completion_len=1, soft_punish_cache=1)
def texts(prompts, completions, answer, trainer_state, **kwargs):
    assert all(type(x) is str for x in [*prompts, *completions]) and answer == ["007"] * 4
    return [trainer_state.global_step + 5, None, 5, 5]
async def only_chats(completions):
    return [float(c[0]["role"] == "assistant") for c in completions]
"""
    )
    terms = ["reward.py:texts", "reward.py:only_chats", "trl.rewards:think_format_reward"]
    succeeds(
        f"{ONE_GROUP} --max-new-tokens 1 --reward-in-process --reward {' --reward '.join(terms)}"
    )
    assert rewards() == [5, 0, 5, 5]


def test_trls_accuracy_reward_runs_in_a_worker(project, ckpt):
    Path("rows.jsonl").write_text(json.dumps({"prompt": "q", "solution": "$1$"}))
    command = f"train --ckpt {ckpt} --dataset-path rows.jsonl --dry-run"
    assert "(accuracy_reward 0)" in succeeds(f"{command} --reward trl.rewards:accuracy_reward")


def test_a_sample_that_every_term_omits_has_no_score(project):
    reward("def reward_fn(completions, **kwargs): return [None, 1, 0, 1]")
    succeeds(ONE_GROUP)
    assert rewards() == [None, 1, 0, 1]
