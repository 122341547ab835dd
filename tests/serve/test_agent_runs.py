"""Agents of every form work with every algorithm, command and SDK call."""

import asyncio
import json
from pathlib import Path

import openai
import pytest

import areno
from areno.api import (
    AgentBatch,
    AgentTrajectoryTurn,
    LossMaskPolicy,
    SamplingParams,
    TrainSequence,
    gspo_loss_fn,
)
from helpers import tiny
from helpers.commands import areno as command
from helpers.commands import lines, succeeds, write_rows
from helpers.episodes import CALL, CHAT, HEAD, TOKENIZER, replies, trained_text
from helpers.marks import also_spawned, slow


@pytest.mark.parametrize(
    "algo",
    [
        "grpo --lora-rank 2 --kl-loss-coef 0.1",
        "gspo",
        slow("dapo"),
        slow("dr_grpo"),
        slow("rloo"),
        slow("cispo"),
        "ppo --critic-warmup-steps 0",
        "distill",
    ],
)
def test_every_policy_algorithm_trains_an_agent_and_resumes(train_agent, byte_ckpt, tmp_path, algo):
    if algo == "distill":
        TOKENIZER.save_pretrained(tiny.save(tmp_path / "teacher", "llama", vocab_size=272))
        algo += " --teacher-ckpt teacher"
    forking = CHAT.replace(
        'user("more")]', 'user("more")]\n        del messages[: 2 * (len(messages) > 3)]'
    )
    flags = f"--algo {algo} --agent-in-process --max-episodes 4 --eval-rows 2 --resume"
    train_agent(forking, f"{flags} --max-steps 2 --save-path unbroken")
    train_agent(forking, flags)
    train_agent(forking, f"{flags} --max-steps 2")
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


@also_spawned
def test_an_agent_written_for_the_original_trains(train_agent, trained):
    Path("reward.py").write_text(
        "def reward_fn(r): return r.metadata['sample_index'] + (r.answer == '007')"
    )
    train_agent(ORIGINAL, "--batch-size 2 --reward-fn-path reward.py")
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
