"""One agentic GRPO step, beside the same with no prefix shared and each turn as its own row."""

import random
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import torch

import areno
from areno.engine.executor import Executor
from areno.learner.optimizer import AdamW
from areno.run.step import Step
from grpo_work import MODEL

SAMPLES, TURNS, SYSTEM_TOKENS, TURN_TOKENS = 8, 6, 500, 32
WORDS = ["red", "blue", "green", "house", "river", "stone", "light", "tree"]  # a token each


def run_episode(example, client):
    messages = [{"role": "system", "content": example["system"]}, {"role": "user", "content": "Go"}]
    for _ in range(TURNS):
        reply = client.chat.completions.create(
            model="any", messages=messages, extra_body={"ignore_eos": True}
        )
        result = " ".join(random.choices(WORDS, k=TURN_TOKENS))
        messages += [reply.choices[0].message, {"role": "tool", "content": result}]
    return random.random()


def share_nothing(stack: ExitStack) -> None:
    for module in ("batch.forest", "learner.microbatch", "engine.pages"):
        stack.enter_context(patch(f"areno.{module}.shared_length", lambda *_: 0))
    train = Step.train

    def by_turn(step, rows, *others):
        turns = [
            replace(sample, trajectory=replace(sample.trajectory, turns=[turn])).to_train(
                row.advantages[-1]
            )
            for sample, row in zip(step.samples, rows, strict=True)
            for turn in sample.turns
        ]
        train(step, turns, *others)

    stack.enter_context(patch.object(Step, "train", by_turn))


def one_step(name: str, shared: bool) -> tuple[float, torch.Tensor]:
    gradients, sampled, update = [], [], AdamW.step
    execute = Executor.run

    def keeping_gradient(optimizer):
        gradients.extend(parameter.grad.flatten().clone() for parameter in optimizer.parameters)
        return update(optimizer)

    def counting(executor, passes, wanted):
        sampled.extend(each.plan.token_count for each in passes)
        return execute(executor, passes, wanted)

    with ExitStack() as stack:
        stack.enter_context(patch.object(AdamW, "step", keeping_gradient))
        stack.enter_context(patch.object(Executor, "run", counting))
        if not shared:
            share_nothing(stack)
        (step,) = areno.train(
            algo="grpo",
            ckpt=MODEL,
            dataset=[{"system": " ".join(random.Random(0).choices(WORDS, k=SYSTEM_TOKENS))}],
            agent_fn=run_episode,
            n_samples=SAMPLES,
            max_new_tokens=TURN_TOKENS,
            max_steps=1,
            dtype="float32",
            save_path=stack.enter_context(tempfile.TemporaryDirectory()),
        ).metrics
    print(
        f"{name}: {step['time/step_s']:.1f} s; rollout {step['time/rollout_s']:.1f} s for "
        f"{sum(sampled)} tokens, training {step['time/train_s']:.1f} s for "
        f"{step['train/computed_tokens']}"
    )
    return step["time/step_s"], torch.cat(gradients).double()


if __name__ == "__main__":
    fast, ours = one_step("Shared", True)
    slow, theirs = one_step("Unshared", False)
    gap = (ours - theirs).norm() / theirs.norm()
    print(f"{slow / fast:.1f}x as fast; the gradients differ by {gap:.1e} of their norm")
