"""`areno online` trains on its clients' episodes: each once, whatever happens to the process."""

import itertools
import math
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from safetensors.torch import load_file

from areno_algos.advantages import centred, normalised
from areno_serve.online.buffer import Buffer, Ledger
from areno_serve.online.journal import EndedEpisode
from areno_serve.online.left_out import LeftOut
from helpers.commands import areno, lines, succeeds
from helpers.marks import slow
from helpers.online import ADMIN, trained_sessions, until


def test_sessions_rewards_groups_and_keys(online):
    with online("--batch-size 5 --max-steps 1 --session-timeout-s 4") as server:
        idle, first, second = (server.start(task_id=task) for task in ("idle", "pair", "pair"))
        keys = [idle.api_key, first.api_key, second.api_key]
        assert server.post("/rl/set_reward", first.api_key, reward=1).status_code == 400
        replies = [server.ask(first.api_key, text).json()["id"] for text in "ab"]
        server.ask(second.api_key)
        for path, key, body in (
            ("/rl/start_session", "wrong", {}),
            ("/rl/start_session", first.api_key, {}),
            ("/rl/set_reward", ADMIN, {"reward": 1}),
            ("/rl/end_session", second.api_key, {"session_id": first.session_id}),
        ):
            assert server.post(path, key, **body).status_code == 401
        for body in ({"reward": 1, "interaction_id": replies[0]}, {"reward": "much"}, {}):
            assert server.post("/rl/set_reward", second.api_key, **body).status_code == 400
        server.post("/rl/set_reward", first.api_key, reward=0.25, interaction_id=replies[0])
        for session, reward in ((first, 2), (second, -1)):
            server.post("/rl/set_reward", session.api_key, reward=reward)
            server.post("/rl/end_session", session.api_key)
            assert server.ask(session.api_key).status_code == 401

        assert server.play(None).left_out == "no_reward"
        assert server.play(1, f"My key is {ADMIN}.").left_out == "holds_a_key"
        assert server.ask(ADMIN, "Not recorded.").status_code == 200
        fixed = server.start(api_key="my-own-fixed-key")
        for reward in (3, 4):
            server.ask(fixed.api_key)
            server.post("/rl/set_reward", fixed.api_key, reward=reward)
            assert server.start(api_key=fixed.api_key).session_id != fixed.session_id
        time.sleep(4.1)
        assert server.ask(idle.api_key).status_code == 401
        server.play(5)
        server.ends()
    samples, (metrics,) = lines("out/samples.jsonl"), lines("out/metrics.jsonl")
    assert [(s["group"], s["reward"]) for s in samples] == [
        (0, 2.25),
        (0, -1),
        (1, 3),
        (2, 4),
        (3, 5),
    ]
    assert [metrics[f"online/{n}"] for n in ("no_reward", "holds_a_key", "expired")] == [1, 1, 2]
    assert metrics["train/logprob_gap_max"] == 0 < metrics["train/grad_norm"]
    stored = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert not any(key.encode() in stored for key in (ADMIN, fixed.api_key, *keys))
    assert "held a secret" in areno("online --resume --save-path out").output


def test_a_servers_reward_adds_up_a_full_buffer_gives_429_and_old_episodes_are_left_out(online):
    Path("slow.py").write_text(
        "import os, time\ndef reward_fn(record):\n"
        "    while not os.path.exists('go'): time.sleep(0.01)\n    return record.answer"
    )
    with online(
        "--batch-size 1 --max-buffer 2 --max-sessions 9 --max-staleness 1 --max-steps 3 "
        "--reward slow.py"
    ) as server:
        old = server.start(row={"answer": 7})
        server.ask(old.api_key)
        server.play(None, row={"answer": 10}), server.play(1, row={"answer": 20})
        full = server.post("/rl/start_session", ADMIN)
        assert (full.status_code, full.headers["Retry-After"]) == (429, "1")
        assert server.ask(ADMIN).status_code == 200  # while the reward is still at work
        with ThreadPoolExecutor(1) as pool:
            long = pool.submit(server.ask, ADMIN, max_tokens=400, ignore_eos=True)
            Path("go").touch()
            assert long.result().json()["usage"]["completion_tokens"] == 400
        while len(lines("out/metrics.jsonl") if Path("out/metrics.jsonl").exists() else ()) < 2:
            time.sleep(0.05)
        server.post("/rl/end_session", old.api_key)
        server.play(None, row={"answer": 30})
        server.ends()
    assert [sample["reward"] for sample in lines("out/samples.jsonl")] == [10, 21, 30]
    assert lines("out/metrics.jsonl")[-1]["online/too_stale"] == 1


def test_no_episode_ends_the_run_and_those_left_out_are_counted_aloud(online):
    with online("--algo dapo --batch-size 2 --max-steps 1 --max-staleness 1") as server:
        assert server.post("/rl/start_session", ADMIN, row={"prompt": [1]}).status_code == 400
        held = [server.start(api_key=f"a-fixed-key-{number}") for number in range(4)]
        full = server.post("/v1/rl/start_session", ADMIN)
        assert full.status_code == 429 and "--max-sessions" in full.text
        assert server.ask(held[0].api_key, n=2).status_code == 400
        server.ask(held[0].api_key)
        assert server.post("/rl/set_reward", held[0].api_key, reward=1e29).status_code == 400
        for session in held:
            server.post("/rl/end_session", session.api_key)
        assert "ended or expired" in server.ask(held[0].api_key).text
        assert server.play(1, f"Its key was {held[3].api_key}.").left_out == "holds_a_key"
        server.play(0), server.play(1)
        output = server.ends()
    assert "In all, 3 episodes were left out, because the session ended before any" in output
    (metrics,) = lines("out/metrics.jsonl")
    assert metrics["rollout/kept_groups"] == 2 and metrics["train/grad_norm"] > 0


def test_the_answer_key_names_a_field_of_a_sessions_row(online):
    Path("given.py").write_text("def reward_fn(record):\n    return record.answer")
    with online("--batch-size 1 --max-steps 1 --reward given.py --answer-key gold") as server:
        server.play(None, row={"gold": 5})
        server.ends()
    assert lines("out/samples.jsonl")[0]["reward"] == 5


MOODY = """
import os
def reward_fn(record):
    if os.path.exists("down") or record.answer == "poison":
        raise ConnectionError("no judge")
    return 1e40 if record.answer == "absurd" else 0.5
"""


@pytest.mark.parametrize(("seed", "kills"), [(0, 2), slow(1, 4), slow(2, 4)])
def test_killed_under_50_clients_it_trains_each_acknowledged_episode_once(online, seed, kills):
    """Meanwhile the reward has outages, and some episodes cannot be trained."""
    draw, acknowledged, unfit, numbers = random.Random(seed), [], [], itertools.count()
    Path("moody.py").write_text(MOODY)
    flags = "--batch-size 8 --save-interval 3 --max-staleness 1000 --keep-checkpoints 2"
    flags, down = f"{flags} --reward moody.py", Path("down")

    def client(server, stopped):
        with suppress(httpx.HTTPError):
            while not stopped.is_set():
                number = next(numbers)
                kind = {3: "poison", 11: "absurd", 19: "absurd", 27: "long"}.get(number % 60)
                text = [letter * 2800 for letter in "abc"] if kind == "long" else "hi"
                row = {"answer": kind}
                session = server.play(number % 3, text, task_id=number // 2 % 40, row=row)
                assert session.left_out == ("too_long" if kind == "long" else None)
                (unfit if kind else acknowledged).append(session.session_id)

    def acknowledge(count):
        goal = len(acknowledged) + count
        until(lambda: len(acknowledged) >= goal or any(each.done() for each in clients))
        assert len(acknowledged) >= goal, [each.result() for each in clients if each.done()]

    for kill in range(kills):
        with online(flags) as server, ThreadPoolExecutor(50) as pool:
            stopped = threading.Event()
            clients = [pool.submit(client, server, stopped) for _ in range(50)]
            try:
                down.unlink(missing_ok=True)
                acknowledge(draw.randint(40, 100))
                down.touch()
                until(lambda: server.health().status_code == 503)
                if kill % 2:  # the other kills come in the middle of an outage
                    down.unlink()
                    acknowledge(draw.randint(40, 100))
            finally:
                server.process.kill()
                stopped.set()
        assert not any(each.result() for each in clients)
    with online(f"{flags} --batch-size 1 --max-buffer 8") as server:
        acknowledged.append(server.play(1).session_id)
        until(lambda: {*acknowledged} <= {*trained_sessions()})
        server.stop()
    assert {*trained_sessions().values()} == {1}
    assert len(unfit) > 5 and not {*unfit} & {*trained_sessions()}
    steps = lines("out/metrics.jsonl")
    assert [line["step"] for line in steps] == [*range(1, len(steps) + 1)]
    assert all(math.isfinite(line["train/grad_norm"]) for line in steps)
    assert len([*Path("out/episodes").iterdir()]) < len(acknowledged) / 2


def test_an_update_that_harms_the_held_out_rows_is_rolled_back(online, byte_ckpt):
    Path("sure.py").write_text(
        "FIRST = {}\ndef reward_fn(record):\n"
        "    return float(record.tokens == FIRST.setdefault(record.prompt, record.tokens))"
    )
    held_out = (
        "--eval-dataset-path rows.jsonl --eval-reward sure.py --reward-in-process --eval-interval 1"
    )
    with online(f"--batch-size 2 --max-steps 1 --lr 0.5 {held_out}") as server:
        server.play(0), server.play(1)
        assert "step 0's again" in server.ends()
    assert lines("out/metrics.jsonl")[-1]["train/rolled_back"] == 1
    ours, start = (
        load_file(Path(folder, "model.safetensors")) for folder in ("out/final", byte_ckpt)
    )
    assert all(ours[name].equal(tensor) for name, tensor in start.items())
    shutil.rmtree("out/step_000000")
    assert "ended at step 1" in succeeds(f"online --resume --save-path out --api-key {ADMIN}")


def test_a_rollback_replaces_a_checkpoint_that_was_saved_before_it_was_judged(project, ckpt):
    Path("falls.py").write_text(
        "import os\ndef reward_fn(record):\n"
        "    if not record.metadata.get('total_steps') and not os.path.exists('stopped'):\n"
        "        return 1.0\n"
        "    if not os.path.exists('stopped'):\n"
        "        open('stopped', 'w').close()\n"
        "        raise KeyboardInterrupt\n"
        "    return 0.0"
    )
    run = (
        "run recipe.toml --reward-in-process --max-steps 1 --eval-dataset-path rows.jsonl "
        "--eval-reward falls.py --eval-interval 1 --rollback-threshold 0.1 --resume"
    )

    def is_unchanged():
        ours, start = (load_file(Path(each, "model.safetensors")) for each in ("out/final", ckpt))
        return all(ours[name].equal(tensor) for name, tensor in start.items())

    areno(run)
    assert not is_unchanged()
    assert "step 0's again" in succeeds(run) and is_unchanged()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--algo sft", "choose one that samples"),
        ("recipe.toml", "'dataset_path' has no effect online"),
        ("--eval-dataset-path rows.jsonl", "need a reward"),
        ("--max-buffer 2", "at least --batch-size"),
    ],
)
def test_settings_that_cannot_work_online_are_refused(project, ckpt, no_weights, flags, words):
    assert words in areno(f"online --ckpt {ckpt} --port 0 {flags}").output


def test_a_lone_sample_is_compared_with_its_baseline_and_a_group_with_itself():
    samples = [
        SimpleNamespace(reward=r, group=g, baseline=(1.0, 4.0)) for r, g in ((3, 0), (0, 1), (2, 1))
    ]
    assert centred(samples) == [2, -1, 1] and normalised(samples) == pytest.approx([0.5, -1, 1])


@pytest.mark.parametrize("seed", range(20))
def test_the_buffer_hands_each_episode_out_once_in_groups_of_one_task(seed):
    draw, buffer, handed = random.Random(seed), Buffer(4, Ledger(), LeftOut(print)), []
    for number in range(200):
        task = draw.choice([None, "a", "b", str(number // 5)])
        buffer.open_tasks[task] = draw.randrange(2)
        buffer.add(EndedEpisode(buffer.new_number(), "", task, {}, [], None, 0))
        handed += buffer.groups(draw.randint(1, 9), -1)
    buffer.open_tasks.clear()
    while groups := buffer.groups(1, -1):
        handed += groups
    assert sorted(each.number for group in handed for each in group) == [*range(200)]
    assert all(len({e.task_id for e in group}) == 1 <= len(group) <= 4 for group in handed)
