"""Measures what each --quantize costs: the KL from the 16-bit model, and LoRA's gradient."""

import argparse
import json
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.base.config import LoraConfig
from areno.batch.forest import merge
from areno.checkpoint.build import load_model
from areno.checkpoint.source import Source
from areno.hardware.device import HOST, Placement
from areno.lora.attach import attach_lora
from grpo_work import LARGE_MODEL


def texts(gsm8k: Path, source: Source, first: int, count: int) -> list[list[int]]:
    with gsm8k.open(encoding="utf-8") as lines:
        rows = [*map(json.loads, islice(lines, first, first + count))]
    chats = (
        [{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}]
        for r in rows
    )
    return [source.tokenizer.apply_chat_template(chat)["input_ids"] for chat in chats]


def measured(
    name: str, quantize: str, rows: list[list[int]], trained: int
) -> tuple[Tensor, Tensor]:
    """Returns every position's log-probs, and a new adapter's gradient on the first rows."""
    source = Source(name)
    model = load_model(
        source, placement=Placement(HOST, torch.float32, quantize=quantize), is_frozen=True
    )
    attach_lora(model, source, LoraConfig(rank=16), seed=0)
    found = []
    for number, tokens in enumerate(rows):
        with torch.set_grad_enabled(number < trained):
            logprobs = model.logits(model(merge([tokens])[0])).log_softmax(-1)
            if number < trained:
                F.nll_loss(logprobs[:-1], torch.tensor(tokens[1:]), reduction="sum").backward()
        found.append(logprobs.detach())
    return torch.cat(found), torch.cat(
        [p.grad.flatten() for p in model.parameters() if p.requires_grad]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--model", default=LARGE_MODEL)
    parser.add_argument("--first", type=int, default=0, help="the first problem")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--trained", type=int, default=2, help="rows that give the gradient")
    parser.add_argument("--formats", nargs="+", default=["int8", "int4", "nf4"])
    args = parser.parse_args()
    rows = texts(args.gsm8k, Source(args.model), args.first, args.rows)
    exact, gradient = measured(args.model, "none", rows, args.trained)
    print(f"{args.model}, {len(exact)} tokens")
    for quantize in args.formats:
        logprobs, own = measured(args.model, quantize, rows, args.trained)
        kl = (exact.exp() * (exact - logprobs)).sum(-1).mean()
        cosine = F.cosine_similarity(own.double(), gradient.double(), dim=0)
        print(f"{quantize}: KL {kl:.4f} nats a token; the gradient's cosine is {cosine:.4f}")


if __name__ == "__main__":
    main()
