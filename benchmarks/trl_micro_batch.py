"""Finds TRL's best micro-batch size for the GRPO benchmark.

A whole step takes minutes, over which a shared machine's speed drifts by more than the sizes
differ. So this times only what the size affects, the forward and backward passes, with the sizes
taking turns.
"""

import statistics
import time

import torch
from transformers import AutoModelForCausalLM
from trl.trainer.utils import selective_log_softmax

import grpo_work as work

SIZES = (1, 2, 4, 8, 16)
ROUNDS = 5
PADDED_PROMPT = 90
NEW_TOKENS = work.Work().new_tokens


def seconds_per_row(model: torch.nn.Module, rows: int) -> float:
    tokens = torch.randint(1000, (rows, PADDED_PROMPT + NEW_TOKENS))
    mask = torch.ones_like(tokens)
    mask[:, :8] = 0  # TRL pads prompts on the left
    start = time.perf_counter()
    output = model(tokens, mask, logits_to_keep=NEW_TOKENS + 1, use_cache=False)
    selective_log_softmax(output.logits[:, :-1], tokens[:, PADDED_PROMPT:]).mean().backward()
    return (time.perf_counter() - start) / rows


if __name__ == "__main__":
    policy = AutoModelForCausalLM.from_pretrained(work.MODEL, dtype=torch.float32)
    seconds_per_row(policy, 1)
    rounds = [[seconds_per_row(policy, size) for size in SIZES] for _ in range(ROUNDS)]
    for size, times in zip(SIZES, zip(*rounds, strict=True), strict=True):
        each = " ".join(f"{seconds:.2f}" for seconds in times)
        print(f"micro-batch {size:2}: {statistics.mean(times):.2f} s a row (mean of {each})")
