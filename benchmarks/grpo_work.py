"""The work that both sides of the GRPO benchmark do."""

import json
import zlib
from itertools import islice
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 4
SAMPLES = 8
NEW_TOKENS = 64
LR = 1e-6


def questions(path: Path, steps: int, shots: int = 0) -> list[str]:
    """The first GSM8K questions, enough for `steps` steps, each after the same solved `shots`."""
    with path.open(encoding="utf-8") as lines:
        rows = [*map(json.loads, islice(lines, PROMPTS * steps + shots))]
    solved = "".join(f"{row['question']}\n{row['answer']}\n\n" for row in rows[PROMPTS * steps :])
    return [solved + row["question"] for row in rows[: PROMPTS * steps]]


def score(completion: str) -> float:
    """A hash of the text: it differs within every group, so no sample's gradient is skipped."""
    return zlib.crc32(completion.encode()) / 2**32


def reward_fn(example: dict[str, str], completions: list[str]) -> list[float]:
    return [score(completion) for completion in completions]
