"""Times a GRPO step of AReno and of TRL's GRPOTrainer, in turn."""

import argparse
from pathlib import Path

import grpo_work as work
import harness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--rounds", type=int, default=1, help="turns that each side takes")
    parser.add_argument(
        "--steps", type=int, default=3, help="steps in a turn; AdamW's state exists from the second"
    )
    parser.add_argument("--shots", type=int, default=0, help="solved problems before each question")
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's; see trl_micro_batch.py")
    parser.add_argument("--continuous", action="store_true", help="TRL's continuous batching")
    args = parser.parse_args()
    if not args.gsm8k.is_file():
        parser.error(f"{args.gsm8k} does not exist. Get it from openai/grade-school-math.")

    questions = work.questions(args.gsm8k, args.steps, args.shots)
    rows = [{"prompt": text} for text in questions]
    flags = {
        "algo": "grpo",
        "ckpt": work.MODEL,
        "reward-fn-path": work.__file__,
        "batch-size": work.PROMPTS,
        "n-samples": work.SAMPLES,
        "max-new-tokens": work.NEW_TOKENS,
        "lr": work.LR,
    }
    ours, theirs = [], []
    for _ in range(args.rounds):
        ours.append(
            harness.in_new_process("harness:areno_train", rows, flags, "rollout/generated_tokens")
        )
        theirs.append(
            harness.in_new_process("trl_side:grpo", questions, args.micro_batch, args.continuous)
        )
    harness.report(ours, {"TRL": theirs})


if __name__ == "__main__":
    main()
