"""The calculator, and the reward that all the calculator agents share."""

import operator
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "calculator",
            "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}},
        },
    }
]


def calculator(expression: str) -> str:
    """Works out one operation on two whole numbers, such as 12 * 34."""
    parts = re.fullmatch(r"\s*(\d{1,12})\s*([-+*/])\s*([1-9]\d{0,11})\s*", str(expression))
    return str(OPERATIONS[parts[2]](int(parts[1]), int(parts[3]))) if parts else "error"


def score(reply: str | None, answer: int) -> float:
    return float(re.findall(r"-?\d+", (reply or "").replace(",", ""))[-1:] == [str(answer)])
