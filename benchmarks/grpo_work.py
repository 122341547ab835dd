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


def questions(path: Path, steps: int) -> list[str]:
    """The first GSM8K questions, enough for `steps` steps."""
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line)["question"] for line in islice(lines, PROMPTS * steps)]


def score(completion: str) -> float:
    """A hash of the text: it differs within every group, so no sample's gradient is skipped."""
    return zlib.crc32(completion.encode()) / 2**32


def reward_fn(example: dict[str, str], completions: list[str]) -> list[float]:
    return [score(completion) for completion in completions]
