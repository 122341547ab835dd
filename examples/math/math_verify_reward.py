"""1 when the reply's final answer equals the row's, by math-verify. It suits GSM8K and MATH.

`--reward math` does the same with no file. This is one to copy and change.
"""

from math_verify import parse, verify


def reward_fn(record) -> float:
    gold = record.answer[0] if isinstance(record.answer, list) else record.answer
    gold = str(gold).rpartition("####")[2].strip()  # GSM8K's working comes before the mark
    expected = parse(gold if r"\boxed" in gold else rf"\boxed{{{gold}}}")
    return float(verify(expected, parse(record.reply)))
