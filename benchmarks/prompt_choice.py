"""Trains on problems of mixed difficulty with and without --choose-prompts, and prints the
held-out accuracy against the tokens that were generated."""

import argparse
import random
import re
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import accumulate
from statistics import fmean
from typing import Any

import areno
from areno.plugin import RewardRecord

NAMES = ["Ana", "Ben", "Chen", "Dara", "Eli", "Fay", "Gus", "Hana"]
ROWS, HELD_OUT_ROWS, BATCH, EPOCHS = 48, 192, 4, 6
# For each level of difficulty: the sizes of the two numbers, and how they combine.
LEVELS = [
    ((2, 9), (1, 2), "gets {} more", int.__add__),
    ((10, 20), (2, 9), "loses {}", int.__sub__),
    ((21, 60), (11, 39), "gets {} more", int.__add__),
    ((120, 990), (12, 99), "then has {} times as many", int.__mul__),
]


def problems(count: int, seed: int) -> list[dict[str, str]]:
    rng, rows = random.Random(seed), {}
    while len(rows) < count:
        first, second, event, combine = LEVELS[len(rows) % len(LEVELS)]
        name, start, change = rng.choice(NAMES), rng.randint(*first), rng.randint(*second)
        prompt = f"{name} has {start} coins and {event.format(change)}. How many coins now?"
        rows.setdefault(prompt, {"prompt": prompt, "answer": str(combine(start, change))})
    return [*rows.values()]


def last_number(record: RewardRecord) -> float:
    return float(re.findall(r"\d+", record.reply)[-1:] == [record.answer])


def curve(seed: int, **settings: Any) -> list[tuple[int, float]]:
    """Returns the tokens so far and the held-out accuracy, after each epoch."""
    rows = problems(ROWS + HELD_OUT_ROWS, seed)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        result = areno.train(
            algo="grpo",
            ckpt="HuggingFaceTB/SmolLM2-135M-Instruct",
            dataset=rows[:ROWS],
            eval_dataset=rows[ROWS:],
            rewards=last_number,
            reward_in_process=True,
            max_new_tokens=16,
            lora_rank=16,
            quantize="int8",
            batch_size=BATCH,
            epochs=EPOCHS,
            eval_interval=ROWS // BATCH,
            seed=seed,
            save_path=folder,
            **settings,
        )
    so_far = accumulate(line.get("rollout/generated_tokens", 0) for line in result.metrics)
    lines = zip(so_far, result.metrics, strict=True)
    return [(tokens, line["eval/rewards_mean"]) for tokens, line in lines if "eval/rows" in line]


def show(label: str, points: list[tuple[float, float]]) -> None:
    print(f"{label}: {', '.join(f'{share:.1%} at {tokens:.0f}' for tokens, share in points)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--ways", nargs="+", choices=["all", "chosen"], default=["all", "chosen"])
    args = parser.parse_args()
    for way in args.ways:
        curves = []
        for seed in args.seeds:
            curves.append(curve(seed, choose_prompts=way == "chosen"))
            show(f"{way} prompts, seed {seed}", curves[-1])
        means = [tuple(map(fmean, zip(*each, strict=True))) for each in zip(*curves, strict=True)]
        show(f"{way} prompts, mean", means)
