"""No episode stops `areno online`, and no outage of a reward costs it one."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from areno_algos.advantages import centred, leave_one_out, normalised
from areno_serve.online.outage import MAX_STRIKES, Attempt, Outage
from helpers.commands import lines
from helpers.online import ADMIN, trained_sessions, until

KEY = "sk-judge-0123456789abcdef"
JUDGE = f"""
import os
def reward_fn(record):
    if record.answer == "local":
        return 0
    if record.answer == "none" and os.path.exists("down"):
        return None
    if record.answer == "poison" or os.path.exists("down"):
        raise ConnectionError("{KEY} was refused")
    return {{"huge": 1e40, "nan": float("nan"), "near": 9e8}}.get(record.answer, 1)
"""
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def judge(project):
    Path("judge.py").write_text(JUDGE)


def total(name):
    return sum(line.get(f"online/{name}", 0) for line in lines("out/metrics.jsonl"))


def test_episodes_wait_out_an_outage_and_a_stop_while_clients_are_pushed_back(online):
    flags, acknowledged = "--batch-size 2 --max-buffer 4 --max-staleness 1 --reward judge.py", []
    Path("down").touch()
    with online(flags) as server:
        # Each failed retry lets one more in, so the last of these would be stale by their turn.
        for number in range(7):
            row = {"answer": "none" if number % 2 else ""}
            acknowledged.append(server.play(number, row=row).session_id)
        assert (server.health().status_code, server.health().json()["status"]) == (
            503,
            "reward failing",
        )
        tries = [server.post("/rl/start_session", ADMIN) for _ in range(5)]
        refused = [reply for reply in tries if reply.status_code == 503]
        assert refused and all(int(reply.headers["Retry-After"]) >= 1 for reply in refused)
        assert server.ask(ADMIN).status_code == 200
        output = server.stop()
    assert "the reward is down" in output and "7 ended episodes are stored" in output
    assert KEY not in output + refused[0].text and not trained_sessions()
    with online(f"{flags} --max-steps 4") as server:
        until(lambda: server.health().status_code == 503)
        Path("down").unlink()
        until(lambda: server.health().status_code == 200)
        acknowledged.append(server.play(0).session_id)
        server.ends()
    assert trained_sessions() == dict.fromkeys(acknowledged, 1)


def test_episodes_that_the_reward_always_fails_on_are_set_aside_though_they_come_first(online):
    with online("--batch-size 1 --max-buffer 1 --reward judge.py") as server:
        poisoned = [server.play(1, row={"answer": "poison"}).session_id for _ in range(3)]
        good = []

        def are_named():
            good.append(server.play(1).session_id)
            return all(f"the session {each} is left out" in server.output for each in poisoned)

        until(are_named)
        good.append(server.play(1).session_id)
        until(lambda: len(lines("out/metrics.jsonl")) == len(good))
        assert server.health().status_code == 200
        assert KEY not in server.stop()
    assert trained_sessions() == dict.fromkeys(good, 1) and total("reward_failed") == 3


def test_no_episode_is_lost_if_the_reward_scores_others_without_the_judge_that_is_down(online):
    Path("down").touch()
    with online("--batch-size 1 --max-buffer 2 --max-staleness 2 --reward judge.py") as server:
        played = [server.play(1).session_id for _ in range(3)]
        waiting = [*played]

        def are_set_aside():
            played.append(server.play(1, row={"answer": "local"}).session_id)
            return all(f"the session {each} is left out" in server.output for each in waiting)

        until(are_set_aside)
        Path("down").unlink()
        until(lambda: {*waiting} <= {*trained_sessions()})
        server.stop()
    assert {trained_sessions()[each] for each in played} == {1}


def test_an_oversized_episode_and_absurd_scores_are_named_and_leave_the_baseline_alone(online):
    with online("--batch-size 2 --max-steps 1 --reward judge.py") as server:
        long = server.play(1, [f"{number:04d}" * 250 for number in range(40)])
        assert long.left_out == "too_long"
        absurd = [server.play(0, row={"answer": each}) for each in ("huge", "nan")]
        absurd.append(server.play(9e8, row={"answer": "near"}))  # only the sum is too large
        session = server.start()
        server.ask(session.api_key)
        for reward in (1e40, 10**400):
            assert server.post("/rl/set_reward", session.api_key, reward=reward).status_code == 400
        server.play(0), server.play(1)
        output = server.ends()
    assert all(f"the session {each.session_id} is left out" in output for each in (long, *absurd))
    assert [sample["reward"] for sample in lines("out/samples.jsonl")] == [1, 2]
    assert (total("too_long"), total("bad_score")) == (1, 3)
    assert 0 < lines("out/metrics.jsonl")[0]["train/grad_norm"] < 1e3


def test_a_resume_trains_the_first_formats_episodes_and_sets_aside_unfit_ones(online):
    with online("--batch-size 3 --max-steps 1") as server:
        server.play(5), server.play(6)
    folder = Path("out/episodes")
    (folder / "000000001.json").write_text(
        (folder / "000000001.json").read_text().replace("[6.0]", "[7.0]")
    )
    old = FIXTURES / "episodes_format_1"
    for number, (turn, episode) in enumerate(
        [
            ({"prompt_tokens": [9] * 9000}, {}),
            ({}, {"rewards": [1e40]}),
            ({"prompt_tokens": [10**6]}, {}),
            ({"in_call": []}, {}),
            ({}, {"step": "x"}),
        ],
        2,
    ):
        stored = json.loads((old / "000000000.json").read_text())
        stored |= {"turns": [stored["turns"][0] | turn], "task_id": None} | episode
        (folder / f"{number:09d}.json").write_text(json.dumps(stored))
    (folder / "000000007.json").write_text("{")
    for number, path in enumerate(sorted(old.iterdir()), 8):
        shutil.copy(path, folder / f"{number:09d}.json")
    with online("--batch-size 3 --max-steps 1") as server:
        output = server.ends()
    samples = lines("out/samples.jsonl")
    assert [(s["reward"], len(s["messages"])) for s in samples] == [(5, 2), (1, 2), (3, 6)]
    assert [*map(total, ("too_long", "bad_score", "damaged"))] == [1, 1, 5]
    assert all(f"{number:09d}.json" in output for number in (1, 4, 5, 6, 7))


def test_a_held_out_judge_that_is_down_ends_nothing_and_rolls_nothing_back(online):
    flags = "--eval-dataset-path rows.jsonl --eval-reward judge.py --eval-interval 1"
    with online(f"--batch-size 2 --max-steps 3 {flags}") as server:
        until(lambda: Path("out/metrics.jsonl").exists() and Path("out/metrics.jsonl").read_text())
        Path("down").touch()
        for number in range(6):
            server.play(number)
        output = server.ends()
    steps = lines("out/metrics.jsonl")
    assert [line["eval/unscored_frac"] for line in steps] == [0, 1, 1, 1]
    assert "has fallen" not in output and not any("train/rolled_back" in line for line in steps)
    stored = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert KEY not in output and KEY.encode() not in stored


def test_retries_back_off_and_only_failures_beside_a_success_are_strikes():
    now, tries = [0.0], 0
    outage = Outage(2, lambda: now[0])
    for name in "ab":
        outage.report(Attempt([name]), [name], 0)
    for now[0] in range(3600):
        for attempt in outage.due(9):
            tries += 1
            assert not outage.report(attempt, attempt.episodes, 0)
    assert outage.is_on and 120 <= tries <= 130
    for _ in range(MAX_STRIKES - 1):
        assert not outage.report(Attempt(["good"]), [], 1) and not outage.is_on
        now[0] += 60
        for attempt in outage.due(9):
            outage.report(attempt, attempt.episodes, 0)
    assert len(outage.report(Attempt(["good"]), [], 1)) == 2
    (probe,) = outage.due(9)
    assert not outage.report(probe, probe.episodes, 0) and not outage.due(9) and not outage.stalled


@pytest.mark.parametrize("advantages", [normalised, centred, leave_one_out])
def test_the_square_of_an_advantage_under_the_score_limit_is_far_from_overflow(advantages):
    samples = [
        SimpleNamespace(reward=reward, group=group, baseline=(-9.9e8, 0.0))
        for reward, group in ((9.9e8, 0), (9.9e8, 1), (-9.9e8, 1), (0, 2), (5e-324, 2))
    ]
    assert all(math.isfinite(each) and abs(each) < 2e9 for each in advantages(samples))
