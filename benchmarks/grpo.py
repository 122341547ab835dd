"""Times a GRPO step of AReno, of TRL's GRPOTrainer and of Unsloth, in turn."""

import argparse
import tempfile
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import grpo_work
import harness

NF4_BYTES = 4.5 / 8


def areno_side(
    work: grpo_work.Work, rows: list[dict[str, str]], flags: dict[str, Any]
) -> harness.Result:
    with harness.full_length_responses() if work.is_full_length else nullcontext():
        return harness.areno_train(rows, flags, "rollout/generated_tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--work", choices=grpo_work.WORKS, default="small")
    harness.add_options(parser)
    parser.add_argument("--shots", type=int, default=0, help="solved problems before each question")
    sizes = "the peers' sizes to try; see trl_micro_batch.py"
    parser.add_argument("--micro-batch", type=int, nargs="+", default=[8], help=sizes)
    parser.add_argument("--continuous", action="store_true", help="TRL's continuous batching")
    args = parser.parse_args()
    if not args.gsm8k.is_file():
        parser.error(f"{args.gsm8k} does not exist. Get it from openai/grade-school-math.")
    work = grpo_work.WORKS[args.work]
    with tempfile.TemporaryDirectory() as folder:
        if work.model == grpo_work.HYBRID:
            harness.in_new_process("grpo_work:write_hybrid", folder)
            work = replace(work, model=folder)
        compare(work, args)


def compare(work: grpo_work.Work, args: argparse.Namespace) -> None:
    questions = grpo_work.questions(args.gsm8k, work.prompts * args.steps, args.shots)
    rows = [{"prompt": text} for text in questions]
    flags = {
        "algo": "grpo",
        "ckpt": work.model,
        "reward-fn-path": grpo_work.__file__,
        "batch-size": work.prompts,
        "n-samples": work.samples,
        "max-new-tokens": work.new_tokens,
        "lr": grpo_work.LR,
    } | ({"lora-rank": work.lora_rank} if work.lora_rank else {})
    our_precisions, their_precisions = harness.precisions(trains_weights=not work.lora_rank)
    ours, unquantized, theirs = defaultdict(list), defaultdict(list), defaultdict(list)
    side = partial(harness.in_new_process, "grpo:areno_side", work, rows)
    for _ in range(args.rounds):
        for dtype in args.areno or our_precisions:
            own = flags | {"dtype": dtype}
            if work.is_quantized:
                unquantized[f"AReno, {dtype}, 16-bit weights"].append(side(own))
                own |= {"quantize": "nf4"}
            ours[f"AReno, {dtype}"].append(side(own))
        for name in args.quantize:
            ours[f"AReno, {name}"].append(side(flags | {"quantize": name}))
        for size in args.micro_batch:
            options = {"micro_batch": size, "continuous": args.continuous}
            for settings in harness.peers(args, their_precisions, **options):
                theirs[str(settings)].append(settings.run("grpo", work, questions))
    our_seconds = harness.report(ours, theirs)
    if unquantized:
        seconds, _ = min(harness.summarise(*each) for each in unquantized.items())
        print(f"NF4 takes {our_seconds / seconds:.2f}x the time of 16-bit weights")
    computed, sampled = (harness.mean_of(ours, key) for key in ("computed", "tokens"))

    def least_seconds(floor: Any) -> float:
        weight_bytes = NF4_BYTES if work.is_quantized else 2
        decoding = floor.decode(work.prompts * work.samples, work.new_tokens, weight_bytes)
        backward = (1 if work.lora_rank else 2) * floor.forward(computed, sampled)
        return floor.forward(computed - sampled) + decoding + backward

    harness.report_floor(work.model, least_seconds)


if __name__ == "__main__":
    main()
