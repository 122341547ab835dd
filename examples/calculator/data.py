"""Makes the rows, for --dataset-loader-fn. The "path" is the name of a set.

The warm start shows the tool on plain sums only. Which sum a story asks for is left to RL.
"""

import random

from tool import OPERATIONS, TOOLS

WORDED = {
    "+": "What is the sum of {a} and {b}?",
    "-": "What is left of {a} after taking away {b}?",
    "*": "What is the product of {a} and {b}?",
}
STORIES = {
    "+": [
        "A depot has {a} crates and receives {b} more. How many crates does it have now?",
        "A town of {a} people gains {b} people. How many live there now?",
    ],
    "-": [
        "A depot has {a} crates and ships {b} of them. How many crates are left?",
        "A tank holds {a} litres, and {b} litres leak out. How many litres remain?",
    ],
    "*": [
        "There are {a} boxes with {b} nails in each. How many nails are there in all?",
        "A mill makes {a} rolls a day for {b} days. How many rolls does it make?",
    ],
}


def demonstration(a: int, sign: str, b: int) -> dict:
    sum_, result = f"{a} {sign} {b}", OPERATIONS[sign](a, b)
    call = {"name": "calculator", "arguments": {"expression": sum_}}
    messages = [
        {"role": "user", "content": WORDED[sign].format(a=a, b=b)},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": str(result)},
        {"role": "assistant", "content": f"The answer is {result}."},
    ]
    return {"messages": messages, "tools": TOOLS}


def load_training_dataset(path: str, **_) -> list[dict]:
    draw, rows = random.Random(path), []
    for index in range({"warm_start": 400, "stories": 1000, "held_out": 96}[path]):
        a, sign, b = draw.randint(10_000, 99_999), "+-*"[index % 3], draw.randint(1_000, 9_999)
        story = {
            "prompt": draw.choice(STORIES[sign]).format(a=a, b=b),
            "answer": OPERATIONS[sign](a, b),
        }
        rows.append(demonstration(a, sign, b) if path == "warm_start" else story)
    return rows
