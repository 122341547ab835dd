"""The work that both sides of the GRPO benchmark do."""

import json
import zlib
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LR = 1e-6
# Qwen3.5-0.8B's text model. It stands in for a checkpoint's name, and gets random weights.
HYBRID = "Qwen3.5-0.8B's shape"
HYBRID_CONFIG = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}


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
    "hybrid": Work(HYBRID, prompts=2, new_tokens=48, lora_rank=16),
    "granite": Work("ibm-granite/granite-4.0-350m", prompts=2, new_tokens=48, lora_rank=16),
    "qlora": Work(LARGE_MODEL, 1, 4, 32, lora_rank=16, is_full_length=True, is_quantized=True),
}


def write_hybrid(folder: str) -> dict[str, str]:
    """Writes the random hybrid, with SmolLM2's tokenizer. The ids beyond that have no text."""
    import torch
    import transformers

    import random_checkpoint

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.Qwen3_5TextConfig(**HYBRID_CONFIG, eos_token_id=tokenizer.eos_token_id)
    random_checkpoint.write(config, Path(folder), torch.bfloat16)
    tokenizer.save_pretrained(folder)
    return {}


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
