"""An episode's reward comes from its agent or a reward function, within its limits."""

import json
from pathlib import Path

import pytest

from helpers.commands import areno as command
from helpers.commands import lines
from helpers.episodes import CALL, CHAT, HEAD, TOOL_LOOP, replies


def test_a_turns_reward_lands_on_its_last_token(train_agent, trained, monkeypatch):
    replies(monkeypatch, "x", "yy", "z")
    Path("reward.py").write_text("def reward_fn(record): return 10")
    agent = CHAT.replace("noise(messages)", "[1, 0, 2]")
    train_agent(agent, "--algo ppo --critic-warmup-steps 0 --gamma 0.5 --lam 1 --reward reward.py")
    returns = [trained[0].returns[index] for index in trained[0].trained_indices()]
    assert returns == pytest.approx([0.6875, 1.375, 0.75, 1.5, 3, 6, 12])
    assert lines("out/samples.jsonl")[0]["rewards"] == {"reward": 10, "agent": 3}


@pytest.mark.parametrize(
    "flags", ["--max-turns 3", "--max-context-len 150", "--max-turns 3 --agent-in-process"]
)
def test_an_episode_that_loops_past_its_limit_gets_the_lowest_reward(train_agent, flags):
    agent = """
def run_episode(example, client):
    messages = [user("q")]
    ask(client, messages)
    if noise(ask(client, messages).choices[0].message.content) < 0.5:
        return -5
    while True:
        messages += [ask(client, messages).choices[0].message, user("more")]
"""
    train_agent(agent, f"--n-samples 6 {flags}")
    samples = lines("out/samples.jsonl")
    assert {sample["reward"] for sample in samples} == {-5}
    assert {len(sample["messages"]) > 3 for sample in samples} == {True, False}
    assert all(s["finish_reason"] == "length" for s in samples if len(s["messages"]) > 3)


GROUP_RANKING = """
import os
async def rank(episodes):
    if not os.path.exists("tried"):
        open("tried", "w")
        raise ConnectionError("busy")
    for e in episodes:
        assert [m["role"] for m in e.messages] == ["user", "assistant", "tool", "assistant"]
        assert e.tools[0]["function"]["name"] == e.tool_calls[0]["name"] == "f"
        assert (e.tool_results[0]["content"], e.final_answer) == ("r", "done")
        assert [event.type for event in e.trace].count("request") == 2
    return list(range(len(episodes)))
def held_out(record): return 7
"""


def test_a_group_reward_is_retried_and_evaluation_has_its_own_reward(train_agent, monkeypatch):
    replies(monkeypatch, CALL, "done")
    Path("ranking.py").write_text(GROUP_RANKING)
    flags = (
        "--reward ranking.py:rank --reward-retries 1 "
        "--eval-reward ranking.py:held_out --eval-rows 2"
    )
    train_agent(
        TOOL_LOOP.replace("random.random()", "None"), f"{flags} --max-new-tokens 99 --n-samples 3"
    )
    assert [sample["reward"] for sample in lines("out/samples.jsonl")] == [7, 7, 0, 1, 2, 7, 7]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return 1", "Does it use its client?"),
        ("ask(c, [user('q')])", "the agent returned none"),
        ("ask(c, [user('q')]); return [1, 2]", "2 rewards for 1 turns"),
    ],
)
def test_an_agent_that_never_scores_stops_the_run(train_agent, body, words):
    result = train_agent(f"def run_episode(e, c): {body}", "", command)
    assert result.exit_code == 1 and words in result.output.partition("Error:")[2]


def test_an_overrun_is_no_pass_and_no_better_than_finishing(project, byte_ckpt):
    loops = """
def run_episode(example, client):
    for _ in range(2 if "1" in example["prompt"] else 1):
        ask(client, [user("q")], n=2)
    return -3
"""
    Path("agent.py").write_text(HEAD + loops)
    flags = "--agent-fn agent.py --max-new-tokens 2 --max-turns 3 --pass-threshold -3 --json"
    results = json.loads(
        command(f"eval --ckpt {byte_ckpt} --dataset-path rows.jsonl {flags}").stdout
    )
    assert (results["rewards_mean"], results["pass@1"], results["turns"]) == (-3, 0.9, 2)


def test_overlapping_turns_cannot_take_a_list_of_rewards(train_agent):
    agent = """
async def run_episode(example, client):
    options = {"extra_body": {"ignore_eos": True, "min_p": 0.1}}
    await asyncio.gather(ask(client, [user("a")], **options), ask(client, [user("b")], **options))
    return [1, 0]
"""
    assert "requests overlapped" in train_agent(agent, "--max-new-tokens 200", command).output


@pytest.mark.parametrize(
    ("history", "roles"),
    [
        ("messages", "uauaua"),
        ("[{'role': 'system', 'content': f'turn {turn}'}, *messages]", "suasuasua"),
        (
            "[m | {'content': m['content'] + '.' * (m['role'] == 'assistant')} for m in messages]",
            "uauaua",
        ),
    ],
)
def test_a_reply_that_run_agent_sends_back_is_listed_once(train_agent, history, roles):
    Path("reward.py").write_text(
        "def reward_fn(record):\n"
        f"    return ''.join(m['role'][0] for m in record.messages) == {roles!r}"
    )
    agent = f"""
from openai import OpenAI
from areno.api import AgentTrajectoryTurn
def run_agent(ctx, batch):
    client, turns = OpenAI(base_url=ctx.base_url, api_key=ctx.api_key), []
    for item in batch.iter_samples():
        messages = []
        for turn in range(3):
            messages.append({{"role": "user", "content": "go on"}})
            reply = client.chat.completions.create(model="m", messages={history}, max_tokens=4)
            turns.append(AgentTrajectoryTurn(item, messages, reply))
            messages.append({{"role": "assistant", "content": reply.choices[0].message.content}})
    return turns
"""
    train_agent(agent, "--reward reward.py --max-steps 1")
    assert {line["reward"] for line in lines("out/samples.jsonl")} == {1}
