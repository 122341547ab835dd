"""Agents run in real processes, apart from each other, and a faulty one is contained."""

import time
from pathlib import Path

import psutil
import pytest

from helpers.commands import areno as command
from helpers.commands import lines, write_rows
from helpers.episodes import CHAT
from helpers.marks import also_spawned

CROWD = """
async def run_episode(example, client):
    messages, kind = [user(example["prompt"])], example["kind"]
    messages += [(await ask(client, messages)).choices[0].message, user("more")]
    child = subprocess.Popen(["sleep", "600"]) if kind == "hangs" else None
    print(os.getpid(), child.pid if child else "", file=open("pids", "a"), flush=True)
    while len(open("pids").readlines()) < 256:
        time.sleep(0.5)
    match kind:
        case "slow": time.sleep(1)
        case "fails": raise OSError("the tool broke")
        case "dies": os._exit(3)
        case "hangs": time.sleep(600)
    return noise((await ask(client, messages)).choices[0].message.content)
"""


@pytest.mark.spawns
@pytest.mark.slow
def test_256_episodes_run_at_once_with_slow_failing_and_hanging_tools(train_agent):
    kinds = ["hangs", "fails", "dies", "slow", "slow", *["fine"] * 27]
    write_rows("rows.jsonl", [{"prompt": f"q{n}", "kind": kind} for n, kind in enumerate(kinds)])
    output = train_agent(
        CROWD,
        "--batch-size 32 --n-samples 8 --max-episodes 256 --eval-share 0 --agent-timeout-s 60",
    )
    (step,) = lines("out/metrics.jsonl")
    assert [step[f"rollout/agent_{cause}"] for cause in ("timeouts", "errors", "crashes")] == [
        8,
        8,
        8,
    ]
    assert sum(sample["reward"] is not None for sample in lines("out/samples.jsonl")) == 232
    assert "OSError: the tool broke" in output and step["train/logprob_gap_max"] == 0
    time.sleep(0.5)
    pids = {int(pid) for pid in Path("pids").read_text().split()}
    assert not [
        p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"
    ]


@also_spawned
def test_a_key_reaches_only_its_own_episode_and_dies_with_it(train_agent):
    agent = """
def run_episode(example, client):
    stale = [open("key").read()] if os.path.exists("key") else []
    for key in ["guess", *stale]:
        try:
            ask(client.with_options(api_key=key), [user("intruder")])
            return -1
        except openai.AuthenticationError:
            pass
    open("key", "w").write(client.api_key)
    ask(client, [user(f"mine {len(stale)}")])
    return len(stale)
"""
    train_agent(agent, "--max-episodes 1")
    asked = [
        ([m["content"] for m in s["messages"] if m["role"] == "user"], s["reward"])
        for s in lines("out/samples.jsonl")
    ]
    assert asked == [(["mine 0"], 0), (["mine 1"], 1)]


@also_spawned
def test_a_waiting_tool_holds_no_slot_and_a_returning_turn_is_cached(train_agent):
    agent = """
def run_episode(example, client):
    messages = [user("q" * 40)]
    first = ask(client, messages)
    print(file=open("asked", "a"))
    while len(open("asked").read()) < 4:
        time.sleep(0.01)
    again = ask(client, [*messages, first.choices[0].message, user("more")])
    return again.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
"""
    train_agent(agent, "--n-samples 4 --max-running-prompts 1")
    assert [sample["reward"] for sample in lines("out/samples.jsonl")] == [1] * 4


@pytest.mark.parametrize(
    ("agent", "flags", "words"),
    [
        ("", "", "defines no function 'run_episode'"),
        ("def run_episode(example): ...", "", "Write run_episode(example, client)"),
        ("os._exit(1)", "", "died while loading"),
        ("def run_agent(ctx, batch): ...", "", "run_agent gives no reward"),
        (CHAT, "--reward-whole-turn", "has no effect"),
    ],
)
def test_a_bad_agent_is_refused_before_the_weights_load(
    train_agent, no_weights, agent, flags, words
):
    assert words in train_agent(agent, flags, command).output


@pytest.mark.spawns
def test_a_crash_is_seen_at_once_and_a_detached_tool_is_killed(train_agent):
    agent = """
def run_episode(example, client):
    if example["prompt"] == "question 0":
        os.fork() or time.sleep(600)
        os._exit(3)
    open("pid", "w").write(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
    time.sleep(600)
"""
    train_agent(agent, "--batch-size 2 --agent-timeout-s 3", command)
    (step,) = lines("out/metrics.jsonl")
    assert (step["rollout/agent_crashes"], step["rollout/agent_timeouts"]) == (2, 2)
    pid = int(Path("pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"
