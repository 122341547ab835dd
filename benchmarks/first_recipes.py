"""Runs the recipes that `areno init` writes for the word problems, unedited, on each seed."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[1] / "examples"
DATASETS = {"sft": "chats.jsonl", "dpo": "pairs.jsonl", "grpo": "train.jsonl"}
DATASETS |= {"kto": "labelled.jsonl", "reward_model": "pairs.jsonl"}
MEASURES = "eval/loss", "eval/pair_accuracy", "eval/rewards_mean"


def learn(algo: str, seed: int) -> str:
    with tempfile.TemporaryDirectory() as folder:

        def areno(*arguments: object) -> None:
            command = [sys.executable, "-m", "areno", *map(str, arguments)]
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        lines = (ROWS / "word_problems" / DATASETS[algo]).read_text().splitlines(keepends=True)
        Path(folder, "rows.jsonl").write_text("".join(lines[: 64 if algo == "grpo" else None]))
        held_out = ["--eval-dataset-path", ROWS / "word_problems/eval.jsonl"] * (algo == "grpo")
        areno("init", "--algo", algo, "--ckpt", MODEL, "--dataset-path", "rows.jsonl", *held_out)
        began = time.perf_counter()
        areno("run", "recipe.toml", "--seed", seed, "--save-path", "run")
        metrics = [*map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())]
    first, *_, last = (line for line in metrics if line.keys() & MEASURES)
    changes = (f"{key} {first[key]:.3f} -> {last[key]:.3f}" for key in MEASURES if key in last)
    return f"{', '.join(changes)} in {last['step']} steps, {time.perf_counter() - began:.0f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algos", nargs="+", default=[*DATASETS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    for seed in args.seeds:
        for algo in args.algos:
            print(f"{algo}, seed {seed}: {learn(algo, seed)}", flush=True)
