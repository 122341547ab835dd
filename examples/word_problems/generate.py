"""Writes train.jsonl and eval.jsonl: one-step word problems. No sum is in both files."""

import json
import random
from pathlib import Path

NAMES = ["Ana", "Ben", "Chen", "Dara", "Eli", "Fay", "Gus", "Hana", "Ivo", "Jo"]
THINGS = ["apples", "books", "coins", "marbles", "pens", "shells", "stamps", "toys"]
VERBS = {1: ["buys {} more", "finds {} more", "gets {} more"], -1: ["gives away {}", "loses {}"]}


def problem(rng: random.Random, start: int, sign: int, change: int) -> dict[str, object]:
    name, thing, event = rng.choice(NAMES), rng.choice(THINGS), rng.choice(VERBS[sign])
    story = f"{name} has {start} {thing} and {event.format(change)}."
    question = f"How many {thing} does {name} have now? Answer briefly."
    return {"prompt": f"{story} {question}", "answer": start + sign * change}


if __name__ == "__main__":
    rng = random.Random(0)
    sums = [(a, sign, b) for a in range(2, 21) for b in range(2, 10) for sign in (1, -1)]
    sums = [(a, sign, b) for a, sign, b in sums if a + sign * b > 0]
    rng.shuffle(sums)
    for name, part in {"eval": sums[:64], "train": sums[64:]}.items():
        lines = [json.dumps(problem(rng, *numbers)) + "\n" for numbers in part]
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(lines))
