"""Tries learning rates on two generated tasks. The default rates were chosen on these."""

import argparse
import random
import re
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import areno
from areno.plugin import RewardRecord

NAMES = ["Ana", "Ben", "Chen", "Dara", "Eli", "Fay", "Gus", "Hana", "Ivo", "Jo", "Kai", "Lena"]
CITIES = ["Oslo", "Lima", "Cairo", "Dublin", "Tokyo", "Quito", "Delhi", "Rome", "Accra", "Perth"]
MONTHS = ["January", "February", "March", "April", "May", "June", "July", "August", "September"]


class Problem(NamedTuple):
    prompt: str
    right: str
    wrong: str
    answer: str


def larger(rng: random.Random) -> Problem:
    pair = rng.sample(range(10, 100), 2)
    prompt = f"Which number is larger, {pair[0]} or {pair[1]}?"
    return Problem(prompt, f"{max(pair)} is larger.", f"{min(pair)} is larger.", str(max(pair)))


def trips(rng: random.Random) -> Problem:
    name, (start, end), month = rng.choice(NAMES), rng.sample(CITIES, 2), rng.choice(MONTHS)
    story = rng.choice([f"flew from {start} to {end}", f"reached {end} on a flight from {start}"])
    question, right, wrong = rng.choice([("begin", start, end), ("end", end, start)])
    prompt = f"In {month}, {name} {story}. Where did the trip {question}?"
    return Problem(prompt, f"In {right}.", f"In {wrong}.", right)


def first_mention(record: RewardRecord) -> float:
    """Scores 1 if the first number or city in the reply is the answer."""
    found = re.search("|".join([r"\d+", *CITIES]), record.reply)
    return float(found is not None and found[0] == record.answer)


def rows_for(algo: str, task: Callable[[random.Random], Problem], count: int) -> list[Any]:
    rng, problems = random.Random(0), {}
    while len(problems) < count:
        problem = task(rng)
        problems[problem.prompt] = problem
    rows: list[dict[str, Any]] = []
    for prompt, right, wrong, answer in problems.values():
        if algo == "sft":
            rows.append({"prompt": prompt, "response": right})
        elif algo == "kto":
            rows += ({"prompt": prompt, "response": r, "label": r == right} for r in (right, wrong))
        elif algo in ("dpo", "reward_model"):
            rows.append({"prompt": prompt, "chosen": right, "rejected": wrong})
        else:
            rows.append({"prompt": prompt, "answer": answer})
    return rows[:count]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algo")
    parser.add_argument("task", choices=["larger", "trips"])
    parser.add_argument("rates", type=float, nargs="+")
    parser.add_argument("--lora-rank", type=int)
    args = parser.parse_args()
    rows, own = rows_for(args.algo, globals()[args.task], 136), {"epochs": 2}
    if "answer" in rows[0]:
        own = {"max_steps": 16, "rewards": [first_mention], "max_new_tokens": 10}
    for rate in args.rates:
        with tempfile.TemporaryDirectory() as folder:
            areno.train(
                algo=args.algo,
                ckpt="HuggingFaceTB/SmolLM2-135M-Instruct",
                dataset=rows[:96],
                eval_dataset=rows[96:],
                lora_rank=args.lora_rank,
                lr=rate,
                seed=100,
                save_path=folder,
                **own,
            )
