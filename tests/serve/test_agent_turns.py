"""Agents, through the command line, the real `openai` client and real processes."""

import asyncio
import json
import time
from pathlib import Path

import openai
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import areno
import tiny
from areno.agents.episode import Turn, as_row
from areno.api import (
    AgentBatch,
    AgentTrajectoryTurn,
    LossMaskPolicy,
    RolloutSequence,
    SamplingParams,
    TrainSequence,
    gspo_loss_fn,
)
from areno.batch.sequences import Draw
from areno.trainer import driver
from commands import areno as command
from commands import lines, succeeds, write_rows
from servers import script

TOKENIZER = tiny.byte_tokenizer()
CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
HEAD = """
import asyncio, json, os, random, subprocess, time, zlib
import openai
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object",
    "properties": {"x": {"enum": [1, 2]}}, "required": ["x"], "additionalProperties": False}}}]
def user(text): return {"role": "user", "content": text}
def ask(client, messages, **options):
    return client.chat.completions.create(model="gpt-4o", messages=messages, **options)
def noise(value): return zlib.crc32(repr(value).encode()) % 100 / 100
"""
CHAT = """
def run_episode(example, client):
    messages = [user(example["prompt"])]
    for _ in range(3):
        text = ask(client, messages, temperature=0).choices[0].message.content
        messages += [{"role": "assistant", "content": text}, user("more")]
    return noise(messages)
"""
TOOL_LOOP = """
def run_episode(example, client):
    messages = [user("q")]
    while (message := ask(client, messages, tools=TOOLS).choices[0].message).tool_calls:
        messages += [message, {"role": "tool", "tool_call_id": "1", "content": "r"}]
    return random.random()
"""


@pytest.fixture
def run(project, byte_ckpt):
    def run(agent, flags="", how=succeeds):
        Path("agent.py").write_text(HEAD + agent)
        usual = (
            "--batch-size 1 --n-samples 2 --max-steps 1 --max-new-tokens 6 --lr 1e-2 --no-shuffle"
        )
        return how(
            f"train --ckpt {byte_ckpt} --dataset-path rows.jsonl --save-path out "
            f"--agent-fn agent.py {usual} {flags}"
        )

    return run


@pytest.fixture
def trained(monkeypatch):
    rows, train = [], driver.Driver.train
    monkeypatch.setattr(driver.Driver, "train", lambda *a: rows.extend(a[2]) or train(*a))
    return rows


def replies(monkeypatch, *texts):
    """An episode's replies in turn. They are spelt a character at a time: "a", "b" and not "ab"."""

    def spelt(text):
        pieces = [p for chunk in text.split("a") for p in (chunk, "a")][:-1]
        return [token for piece in pieces for token in TOKENIZER.encode(piece)]

    script(
        monkeypatch,
        lambda prompt: [*spelt(texts[TOKENIZER.decode(prompt).count(">assistant") - 1]), 0],
    )


def trained_text(row):
    return TOKENIZER.decode([row.tokens[index] for index in row.trained_indices()])


EIGHT_TURNS = """
async def run_episode(example, client):
    messages = [user("q")]
    for turn in range(8):
        if STREAM:
            chunks = await ask(client, messages, tools=TOOLS, stream=True)
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
        else:
            text = (await ask(client, messages, tools=TOOLS)).choices[0].message.content
        messages.append({"role": "assistant", "content": text})
        messages.append({"role": ["tool", "user"][turn % 2], "content": "go"})
    return noise(messages)
"""


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("template", "flags"),
    [("qwen3", ""), ("qwen3", "--disable-thinking"), ("qwen2_5", "--top-p 0.9")],
)
def test_eight_turns_train_on_what_was_sampled(
    run, trained, shared, byte_ckpt, template, flags, stream
):
    run(
        f"STREAM = {stream}\n{EIGHT_TURNS}",
        f"--chat-template {shared}/chat_templates/{template}.jinja {flags}",
    )
    (step,) = lines("out/metrics.jsonl")
    assert step["train/logprob_gap_max"] == 0 and step["rollout/turns"] == 8
    assert sum(len(row.trained_indices()) for row in trained) == step["rollout/generated_tokens"]
    assert (
        step["train/computed_tokens"]
        < 1.2 * len(trained[0].tokens[trained[0].spans[-1][0] :]) + 600
    )
    if template == "qwen2_5":
        assert not any(row.restarts for row in trained)
        return
    oracle = tiny.oracle(byte_ckpt)
    for start, end in (row := trained[0]).spans:
        expected = tiny.oracle_logprobs(oracle, row.tokens[start:end]).tolist()
        for index in (i for i in row.trained_indices() if start < i < end):
            assert row.logprobs[index] == pytest.approx(expected[index - start - 1], abs=1e-4)


@pytest.mark.parametrize("thinks", [False, True])
def test_p9_sampled_ids_are_kept_and_dropped_reasoning_forks(run, trained, monkeypatch, thinks):
    replies(monkeypatch, *[f"{'<think>hm</think>' * thinks}ab"] * 3)
    assert (
        run(CHAT.replace("noise(messages)", "random.random()"), "--max-new-tokens 9").count(
            "give way"
        )
        == 1
    )
    row, merged = trained[0], TOKENIZER.convert_tokens_to_ids("ab")
    assert trained_text(row) == f"{'<think>hm</think>' * thinks}ab<|im_end|>" * 3
    assert len(row.restarts) == 2 * thinks and (merged in row.tokens) == thinks
    assert merged not in [row.tokens[index] for index in row.trained_indices()]


def test_p10_a_tool_turn_joins_as_a_full_render_does(run, trained, shared, monkeypatch):
    script(
        monkeypatch,
        lambda p: [
            *TOKENIZER.encode("done" if "tool_response" in TOKENIZER.decode(p) else CALL),
            0,
        ],
    )
    run(TOOL_LOOP, f"--chat-template {shared}/chat_templates/qwen2_5.jinja --max-new-tokens 99")
    sample, row = lines("out/samples.jsonl")[0], trained[0]
    scope = {}
    exec(HEAD, scope)
    template = (shared / "chat_templates/qwen2_5.jinja").read_text()
    whole = TOKENIZER.apply_chat_template(
        sample["messages"], scope["TOOLS"], chat_template=template
    )["input_ids"]
    assert row.tokens == whole[:-1] and not row.restarts
    assert trained_text(row) == f"{CALL}<|im_end|>done<|im_end|>"
    assert "".join(
        text for text, is_trained in sample["contexts"][0] if is_trained
    ) == trained_text(row)


def test_a_call_spaced_otherwise_than_the_template_still_continues(run, trained, monkeypatch):
    replies(monkeypatch, tight := CALL.replace(" ", ""), "done")
    run(TOOL_LOOP, "--max-new-tokens 99")
    assert not trained[0].restarts and f"{tight}<|im_end|>\n<|im_start|>tool" in TOKENIZER.decode(
        trained[0].tokens
    )


@pytest.mark.parametrize(
    "bad",
    [
        CALL.replace("1}", "1,"),
        CALL.replace('{"x": 1}', "[1]"),
        CALL.replace('{"x": 1}', "null"),
        CALL.replace('"f"', '"g"'),
    ],
    ids=range(4),
)
def test_p12_a_bad_call_runs_no_tool_and_is_trained(run, trained, monkeypatch, bad):
    replies(monkeypatch, bad)
    run(TOOL_LOOP, "--max-new-tokens 99")
    assert [trained_text(row) for row in trained] == [f"{bad}<|im_end|>"] * 2


def test_forced_tokens_are_not_trained_and_the_rest_keep_their_distribution(run, trained):
    agent = """
def run_episode(example, client):
    ask(client, [user("q")], tools=TOOLS, tool_choice={"function": {"name": "f"}})
    return random.random()
"""
    run(agent, "--max-new-tokens 99 --disable-thinking")
    assert {trained_text(row) for row in trained} <= {"1", "2"} and trained
    assert lines("out/metrics.jsonl")[0]["train/logprob_gap_max"] == 0


def turn_of(prompt, reply):
    response = RolloutSequence(
        resp_tokens=reply, resp_logprobs=[-1.0] * len(reply), draws=[Draw()] * len(reply)
    )
    return Turn(prompt, response, [False] * len(reply), [], {}, [])


TOKENS = st.lists(st.integers(3, 5), min_size=1, max_size=3)


@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.integers(0, 9), TOKENS, TOKENS), min_size=1, max_size=5
    )
)
def test_any_tree_of_turns_is_one_sequence_with_each_token_in_its_context(tree_scorer, moves):
    trainer, oracle = tree_scorer
    histories, turns = [[]], []
    for back, cut, given_, reply in moves:
        history = histories[-1 - back % 3 % len(histories)]
        turns.append(turn_of(history[: len(history) - cut % 2 * cut] + given_, reply))
        histories.append(turns[-1].prompt_tokens + reply)
    row = as_row(turns)
    (scores,) = trainer.score_logprobs("actor", [row])
    own = (
        tiny.oracle_logprobs(oracle, history)[-len(t.response.draws) :]
        for t, history in zip(turns, histories[1:], strict=True)
    )
    assert [scores[index] for index in row.trained_indices()] == pytest.approx(
        torch.cat([*own]).tolist(), abs=1e-4
    )


@pytest.fixture(scope="module")
def tree_scorer(ckpt):
    with areno.Trainer(1, ckpt) as trainer:
        yield trainer, tiny.oracle(ckpt)


def test_a_forked_episode_counts_once_in_a_sequence_loss(ckpt):
    forked, other = as_row([turn_of([3], [4]), turn_of([5], [6, 7])]), as_row([turn_of([3], [8])])
    forked.advantages, other.advantages = [1.0] * 5, [-1.0] * 2
    forked.logprobs = other.logprobs = []
    with areno.Trainer(1, ckpt) as trainer:
        assert trainer.train([forked, other], gspo_loss_fn)["loss"] == pytest.approx(0, abs=1e-6)


def test_a_turns_reward_lands_on_its_last_token(run, trained, monkeypatch):
    replies(monkeypatch, "x", "yy", "z")
    Path("reward.py").write_text("def reward_fn(record): return 10")
    agent = CHAT.replace("noise(messages)", "[1, 0, 2]")
    run(agent, "--algo ppo --critic-warmup-steps 0 --gamma 0.5 --lam 1 --reward reward.py")
    returns = [trained[0].returns[index] for index in trained[0].trained_indices()]
    assert returns == pytest.approx([0.6875, 1.375, 0.75, 1.5, 3, 6, 12])
    assert lines("out/samples.jsonl")[0]["rewards"] == {"reward": 10, "agent": 3}


@pytest.mark.parametrize(
    "flags", ["--max-turns 3", "--max-context-len 150", "--max-turns 3 --agent-in-process"]
)
def test_looping_is_not_free(run, flags):
    agent = """
def run_episode(example, client):
    messages = [user("q")]
    ask(client, messages)
    if noise(ask(client, messages).choices[0].message.content) < 0.5:
        return -5
    while True:
        messages += [ask(client, messages).choices[0].message, user("more")]
"""
    run(agent, f"--n-samples 6 {flags}")
    samples = lines("out/samples.jsonl")
    assert {sample["reward"] for sample in samples} == {-5}
    assert {len(sample["messages"]) > 3 for sample in samples} == {True, False}
    assert all(s["finish_reason"] == "length" for s in samples if len(s["messages"]) > 3)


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
def test_256_episodes_at_once_with_slow_failing_and_hanging_tools(run):
    kinds = ["hangs", "fails", "dies", "slow", "slow", *["fine"] * 27]
    write_rows("rows.jsonl", [{"prompt": f"q{n}", "kind": kind} for n, kind in enumerate(kinds)])
    output = run(CROWD, "--batch-size 32 --n-samples 8 --max-episodes 256 --agent-timeout-s 60")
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


def test_a_key_reaches_only_its_own_episode_and_dies_with_it(run):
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
    run(agent, "--max-episodes 1")
    asked = [
        ([m["content"] for m in s["messages"] if m["role"] == "user"], s["reward"])
        for s in lines("out/samples.jsonl")
    ]
    assert asked == [(["mine 0"], 0), (["mine 1"], 1)]


def test_a_waiting_tool_holds_no_slot_and_a_returning_turn_is_cached(run):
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
    run(agent, "--n-samples 4 --max-running-prompts 1")
    assert [sample["reward"] for sample in lines("out/samples.jsonl")] == [1] * 4


JUDGE = """
import os
async def judge(episodes):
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


def test_a_judge_ranks_a_group_with_retries_and_evaluation_has_its_own_reward(run, monkeypatch):
    replies(monkeypatch, CALL, "done")
    Path("judge.py").write_text(JUDGE)
    flags = (
        "--reward judge.py:judge --reward-retries 1 --eval-reward judge.py:held_out --eval-rows 2"
    )
    run(TOOL_LOOP.replace("random.random()", "None"), f"{flags} --max-new-tokens 99 --n-samples 3")
    assert [sample["reward"] for sample in lines("out/samples.jsonl")] == [7, 7, 0, 1, 2, 7, 7]


@pytest.mark.parametrize(
    "algo",
    [
        "grpo --lora-rank 2 --kl-loss-coef 0.1",
        "gspo",
        "dapo",
        "dr_grpo",
        "rloo",
        "cispo",
        "ppo --critic-warmup-steps 0",
        "distill",
    ],
)
def test_every_policy_algorithm_trains_an_agent_and_resumes(run, byte_ckpt, tmp_path, algo):
    if algo == "distill":
        TOKENIZER.save_pretrained(tiny.save(tmp_path / "teacher", "llama", vocab_size=272))
        algo += " --teacher-ckpt teacher"
    forking = CHAT.replace(
        'user("more")]', 'user("more")]\n        del messages[: 2 * (len(messages) > 3)]'
    )
    flags = f"--algo {algo} --agent-in-process --max-episodes 4 --eval-rows 2 --resume"
    run(forking, f"{flags} --max-steps 2 --save-path unbroken")
    run(forking, flags)
    run(forking, f"{flags} --max-steps 2")
    (ours, unbroken) = (
        next(Path(name, "final").glob("*.safetensors")).read_bytes() for name in ("out", "unbroken")
    )
    assert ours == unbroken != next(Path("out/step_000001").glob("*.safetensors")).read_bytes()


ORIGINAL = """
from areno.api.agentic import AgentTrajectory, AgentTrajectoryTurn
async def run_agent(ctx, batch):
    client = openai.AsyncOpenAI(base_url=ctx.get_base_url(), api_key=ctx.api_key)
    async def play(item):
        messages, turns = [user(item.prompt)], []
        for _ in range(2):
            response = await ask(client, messages)
            turns.append(AgentTrajectoryTurn(item=item, messages=list(messages), response=response))
            messages += [response.choices[0].message, user("more")]
        return AgentTrajectory(turns=turns)
    assert len(batch) == 4
    played = await asyncio.gather(*map(play, batch.iter_samples()))
    ctx.finish_requests()
    return played[:-1]
"""


def test_the_originals_form_runs(run, trained):
    Path("reward.py").write_text(
        "def reward_fn(r): return r.metadata['sample_index'] + (r.answer == '007')"
    )
    run(ORIGINAL, "--batch-size 2 --reward-fn-path reward.py")
    assert [sample["reward"] for sample in lines("out/samples.jsonl")] == [1, 2, 1, None]
    assert lines("out/metrics.jsonl")[0]["train/logprob_gap_max"] == 0
    assert [TOKENIZER.decode(row.tokens).count("<|im_start|>assistant") for row in trained] == [
        2
    ] * 3


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({}, f"so{CALL}<|im_end|>"),
        ({"assistant_text": False}, CALL),
        ({"assistant_tool_calls": False}, "so<|im_end|>"),
    ],
)
def test_a_session_serves_an_agent_in_a_program(byte_ckpt, monkeypatch, policy, expected):
    replies(monkeypatch, f"so{CALL}")
    tools = [{"type": "function", "function": {"name": "f"}}]

    async def program(trainer):
        prompts = next(
            trainer.load_prompt_batches([{"prompt": "q"}], batch_size=1, max_prompt_tokens=99)
        )
        params = SamplingParams(max_new_tokens=99, temperature=0.7)
        async with trainer.rollout_session(
            sampling_params=params, loss_mask_policy=LossMaskPolicy(**policy)
        ) as ctx:
            async with openai.AsyncOpenAI(base_url=ctx.base_url, api_key=ctx.api_key) as client:
                (item,) = AgentBatch.from_prompt_batch(prompts, 1).iter_samples()
                messages = [{"role": "user", "content": item.prompt}]
                response = await client.chat.completions.create(
                    model="m", messages=messages, tools=tools
                )
            assert trainer.rollout_batch(["q"])[0].sequences[0].text.startswith("so")
            return ctx.train_batch(
                AgentTrajectoryTurn(item, messages, response), lambda r: len(r.tool_calls)
            )

    with areno.Trainer(1, byte_ckpt) as trainer:
        batch = asyncio.run(program(trainer))
        row = TrainSequence(
            tokens=batch.token_rows[0],
            loss_mask=batch.loss_masks[0],
            logprobs=batch.rollout_logprobs[0],
            scalar_advantage=1,
        )
        assert (trained_text(row), batch.rewards) == (expected, [1])
        assert trainer.train([row], gspo_loss_fn)["logprob_gap_max"] == 0


@pytest.mark.spawns
def test_eval_and_areno_train_take_an_agent(project, byte_ckpt):
    Path("agent.py").write_text(HEAD + CHAT.replace("noise(messages)", "1"))
    printed = command(
        f"eval --ckpt {byte_ckpt} --dataset-path rows.jsonl --agent-fn agent.py "
        "--max-new-tokens 2 --json"
    )
    assert json.loads(printed.stdout)["pass@1"] == 1

    def play(example, client):
        return len(client.responses.create(model="m", input=str(example["n"])).output_text)

    result = areno.train(
        ckpt=byte_ckpt, dataset=[{"n": 1}], agent_fn=play, max_new_tokens=4, max_steps=1
    )
    assert result.metrics[0]["rollout/rewards_mean"] > 0


@pytest.mark.parametrize(
    ("agent", "flags", "words"),
    [
        ("", "", "defines no function 'run_episode'"),
        ("def run_episode(example): ...", "", "Write run_episode(example, client)"),
        ("os._exit(1)", "", "died while loading"),
        ("def run_agent(ctx, batch): ...", "", "run_agent gives no reward"),
        (CHAT, "--agent-in-process --agent-timeout-s 1", "has no effect"),
    ],
)
def test_a_bad_agent_is_refused_before_the_weights_load(run, no_weights, agent, flags, words):
    assert words in run(agent, flags, command).output


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return 1", "Does it use its client?"),
        ("ask(c, [user('q')])", "the agent returned none"),
        ("ask(c, [user('q')]); return [1, 2]", "2 rewards for 1 turns"),
    ],
)
def test_an_agent_that_never_scores_stops_the_run(run, body, words):
    result = run(f"def run_episode(e, c): {body}", "", command)
    assert result.exit_code == 1 and words in result.output.partition("Error:")[2]


@pytest.mark.parametrize("agent", ["agent", "openai_agents", "langgraph_agent"])
def test_the_example_agents_use_the_calculator(project, root, byte_ckpt, monkeypatch, agent):
    replies(
        monkeypatch,
        CALL.replace('"f"', '"calculator"').replace('"x": 1', '"expression": "6 * 7"'),
        "42",
    )
    write_rows("rows.jsonl", [{"prompt": "q", "answer": 42}])
    folder = root / "examples/calculator"
    succeeds(
        f"train --ckpt {byte_ckpt} --chat-template {folder}/template.jinja "
        f"--agent-fn {folder}/{agent}.py "
        "--dataset-path rows.jsonl --max-steps 1 --n-samples 2 --save-path out"
    )
    for sample in lines("out/samples.jsonl"):
        assert (sample["reward"], sample["messages"][2]["content"], len(sample["contexts"])) == (
            1,
            "42",
            1,
        )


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


def test_overlapping_turns_cannot_take_a_list_of_rewards(run):
    agent = """
async def run_episode(example, client):
    options = {"extra_body": {"ignore_eos": True, "min_p": 0.1}}
    await asyncio.gather(ask(client, [user("a")], **options), ask(client, [user("b")], **options))
    return [1, 0]
"""
    assert "requests overlapped" in run(agent, "--max-new-tokens 200", command).output


@pytest.mark.spawns
def test_a_crash_is_seen_at_once_and_a_detached_tool_is_killed(run):
    agent = """
def run_episode(example, client):
    if example["prompt"] == "question 0":
        os.fork() or time.sleep(600)
        os._exit(3)
    open("pid", "w").write(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
    time.sleep(600)
"""
    run(agent, "--batch-size 2 --agent-timeout-s 3", command)
    (step,) = lines("out/metrics.jsonl")
    assert (step["rollout/agent_crashes"], step["rollout/agent_timeouts"]) == (2, 2)
    pid = int(Path("pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"
