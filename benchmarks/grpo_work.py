"""The work that both sides of the GRPO benchmark do."""

import json
import zlib
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LR = 1e-6


@dataclass(frozen=True)
class Work:
    """One step samples `samples` responses of up to `new_tokens` to each of `prompts` questions."""

    model: str = MODEL
    prompts: int = 4
    samples: int = 8
    new_tokens: int = 64
    lora_rank: int | None = None
    is_full_length: bool = False  # no response may end early
    is_quantized: bool = False


WORKS = {
    "small": Work(),
    "long": Work(prompts=1, new_tokens=512, is_full_length=True),
    "lora": Work(LARGE_MODEL, prompts=2, new_tokens=48, lora_rank=16),
    "qlora": Work(LARGE_MODEL, 1, 4, 32, lora_rank=16, is_full_length=True, is_quantized=True),
}


def questions(path: Path, count: int, shots: int = 0) -> list[str]:
    """Returns the first GSM8K questions, each after the same `shots` solved problems."""
    with path.open(encoding="utf-8") as lines:
        rows = [*map(json.loads, islice(lines, count + shots))]
    solved = "".join(f"{row['question']}\n{row['answer']}\n\n" for row in rows[count:])
    return [solved + row["question"] for row in rows[:count]]


def score(completion: str) -> float:
    """A hash of the text: it differs within every group, so no sample's gradient is skipped."""
    return zlib.crc32(completion.encode()) / 2**32


def reward_fn(example: dict[str, str], completions: list[str]) -> list[float]:
    return [score(completion) for completion in completions]
