"""1 when the last number in the completion is the answer, else 0."""

import re


def reward_fn(example: dict, completions: list[str]) -> list[float]:
    numbers = [re.findall(r"-?\d+(?:\.\d+)?", completion) for completion in completions]
    return [float(bool(found) and float(found[-1]) == example["answer"]) for found in numbers]
