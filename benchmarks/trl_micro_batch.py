"""Finds TRL's best micro-batch size and attention for a GRPO benchmark.

A whole step takes minutes, over which a shared machine's speed drifts by more than the settings
differ. So this times only the forward and backward passes, with the settings taking turns.
"""

import argparse
import statistics
import time
from itertools import product

import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM
from trl.trainer.utils import selective_log_softmax

from grpo_work import WORKS
from trl_side import lora_config

PADDED_PROMPT = 90


def seconds_per_row(model: torch.nn.Module, new_tokens: int, attention: str, rows: int) -> float:
    model.set_attn_implementation(attention)
    tokens = torch.randint(1000, (rows, PADDED_PROMPT + new_tokens))
    mask = torch.ones_like(tokens)
    mask[:, :8] = 0  # TRL pads prompts on the left
    start = time.perf_counter()
    output = model(tokens, attention_mask=mask, logits_to_keep=new_tokens + 1, use_cache=False)
    selective_log_softmax(output.logits[:, :-1], tokens[:, PADDED_PROMPT:]).mean().backward()
    return (time.perf_counter() - start) / rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORKS, default="small")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    work = WORKS[args.work]
    policy = AutoModelForCausalLM.from_pretrained(work.model, dtype=args.dtype)
    policy = get_peft_model(policy, lora_config(work.lora_rank)) if work.lora_rank else policy
    settings = [*product(("sdpa", "eager"), args.sizes)]
    seconds_per_row(policy, work.new_tokens, *settings[0])
    rounds = [
        [seconds_per_row(policy, work.new_tokens, *each) for each in settings]
        for _ in range(args.rounds)
    ]
    for (attention, size), times in zip(settings, zip(*rounds, strict=True), strict=True):
        each = " ".join(f"{seconds:.2f}" for seconds in times)
        print(f"{attention}, micro-batch {size}: {statistics.mean(times):.2f} s a row ({each})")


if __name__ == "__main__":
    main()
