"""The synchronous loop beside the asynchronous ones, on the same cores, rows and tool waits.

The work is the quickstart's, but each episode waits for a tool after its answer.
"""

import argparse
import itertools
import os
import random
import runpy
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import areno
from grpo_work import MODEL

TASK = Path(__file__).parents[1] / "examples/word_problems"
LOOPS = {
    "Synchronous": {},
    "One step ahead": {"max_staleness": 1},
    "Up to three steps ahead": {"max_staleness": 3},
}


def tool_wait(prompt: str, claims: Path) -> float:
    """Log-normal, and the same in every loop: a prompt's episodes take its waits in turn."""
    for turn in itertools.count():
        with suppress(FileExistsError):
            os.close(os.open(claims / f"{prompt} {turn}", os.O_CREAT | os.O_EXCL))
            return random.Random(f"{prompt} {turn}").lognormvariate(0, 1.5)


def train(steps: int, settings: dict) -> list[dict]:
    reward_fn = runpy.run_path(str(TASK / "reward.py"))["reward_fn"]
    held_out = (TASK / "eval.jsonl").read_text()
    with tempfile.TemporaryDirectory() as scratch:

        def run_episode(example, client):
            messages = [{"role": "user", "content": example["prompt"]}]
            reply = client.chat.completions.create(model="any", messages=messages)
            if example["prompt"] not in held_out:
                time.sleep(tool_wait(example["prompt"], Path(scratch)))
            return reward_fn(example, [reply.choices[0].message.content])[0]

        return areno.train(
            algo="grpo",
            ckpt=MODEL,
            dataset=TASK / "train.jsonl",
            eval_dataset=TASK / "eval.jsonl",
            agent_fn=run_episode,
            batch_size=2,
            max_new_tokens=16,
            max_steps=steps,
            lr=2e-5,
            lr_decay_style="constant",
            save_path=Path(scratch, "run"),
            **settings,
        ).metrics


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    steps = parser.parse_args().steps
    results = {name: train(steps, settings) for name, settings in LOOPS.items()}
    for name, (before, *lines) in results.items():
        seconds, tokens = (
            sum(line[key] for line in lines) for key in ("time/step_s", "rollout/generated_tokens")
        )
        print(
            f"{name}: {seconds:.0f} s for {tokens} tokens; held-out reward "
            f"{before['eval/rewards_mean']:.3f} -> {lines[-1]['eval/rewards_mean']:.3f}"
        )
