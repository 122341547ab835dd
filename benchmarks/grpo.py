"""Times a GRPO step of AReno and of TRL's GRPOTrainer, in turn, each in a process of its own."""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import resource
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import grpo_work as work


def measure(side: str, *arguments: Any) -> dict[str, Any]:
    with contextlib.redirect_stdout(sys.stderr):
        result = importlib.import_module(side).run(*arguments)
    unit = 1 if sys.platform == "darwin" else 1024
    return result | {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}


def in_new_process(side: str, *arguments: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, side, *arguments).result()


def summarise(name: str, runs: list[dict[str, Any]]) -> tuple[float, float]:
    seconds = [step for run in runs for step in run["seconds"]]
    tokens = statistics.mean(count for run in runs for count in run["generated_tokens"])
    median, peak = statistics.median(seconds), max(run["peak_gb"] for run in runs)
    each = " ".join(f"{step:.1f}" for step in seconds)
    print(f"{name}: {median:.1f} s a step (median of {each}), {peak:.2f} GB, {tokens:.0f} tokens")
    return median, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each side takes")
    parser.add_argument(
        "--steps", type=int, default=2, help="steps in a turn; AdamW's state exists from the second"
    )
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's; see trl_micro_batch.py")
    parser.add_argument("--continuous", action="store_true", help="TRL's continuous batching")
    args = parser.parse_args()
    if not args.gsm8k.is_file():
        parser.error(f"{args.gsm8k} does not exist. Get it from openai/grade-school-math.")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    questions = work.questions(args.gsm8k, args.steps)
    ours, theirs = [], []
    for _ in range(args.rounds):
        ours.append(in_new_process("grpo_areno", questions))
        theirs.append(in_new_process("grpo_trl", questions, args.micro_batch, args.continuous))
    our_seconds, our_peak = summarise("AReno", ours)
    trl_seconds, trl_peak = summarise("TRL", theirs)
    print(f"{trl_seconds / our_seconds:.2f}x as fast, in {our_peak / trl_peak:.0%} of the memory")


if __name__ == "__main__":
    main()
