"""Writes one-step word problems. No sum of eval.jsonl is in train.jsonl, whose problems are also
written as chats, as preference pairs and as labelled replies."""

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


def worked(start: int, sign: int, change: int, error: int = 0) -> str:
    return f"{start} {'+-'[sign < 0]} {change} = {start + sign * change + error}"


def write(name: str, rows: list[dict[str, object]]) -> None:
    Path(__file__).with_name(f"{name}.jsonl").write_text(
        "".join(json.dumps(r) + "\n" for r in rows)
    )


if __name__ == "__main__":
    rng = random.Random(0)
    sums = [(a, sign, b) for a in range(2, 21) for b in range(2, 10) for sign in (1, -1)]
    sums = [(a, sign, b) for a, sign, b in sums if a + sign * b > 0]
    rng.shuffle(sums)
    write("eval", [problem(rng, *numbers) for numbers in sums[:64]])
    write("train", rows := [problem(rng, *numbers) for numbers in sums[64:]])
    chats, pairs = [], []
    for row, (a, sign, b) in zip(rows, sums[64:], strict=True):
        turns = zip(("user", "assistant"), (row["prompt"], worked(a, sign, b)), strict=True)
        chats.append(
            {
                "messages": [{"role": role, "content": text} for role, text in turns],
                "answer": row["answer"],
            }
        )
        wrong = rng.choice([worked(a, -sign, b), worked(a, sign, b, rng.choice([-1, 1, 2]))])
        pairs.append(row | {"chosen": worked(a, sign, b), "rejected": wrong})
    write("chats", chats)
    write("pairs", pairs)
    write(
        "labelled",
        [
            {"prompt": p["prompt"], "response": p[side], "label": side == "chosen"}
            for p in pairs[:100]
            for side in ("chosen", "rejected")
        ],
    )
