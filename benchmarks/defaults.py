"""Trains on the word problems with only a model, rows and, for RL, a reward and a token limit."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

TASK = Path(__file__).parents[1] / "examples/word_problems"
DATASETS = {"sft": "chats.jsonl", "dpo": "pairs.jsonl", "kto": "labelled.jsonl"}
DATASETS |= {"grpo": "train.jsonl"}
SCORING = "--reward", TASK / "reward.py", "--max-new-tokens", 16
WAYS = {"full": (), "lora": ("--lora-rank", 16), "int8": ("--lora-rank", 16, "--quantize", "int8")}


def areno(*arguments: object) -> str:
    command = [sys.executable, "-m", "areno", *map(str, arguments)]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "Warning" not in done.stdout + done.stderr, done.stdout + done.stderr
    return done.stdout


def accuracy(model: object) -> float:
    rows = "--dataset-path", TASK / "eval.jsonl"
    return json.loads(areno("eval", "--ckpt", model, *rows, *SCORING, "--json"))["rewards_mean"]


def learn(model: str, algo: str, *flags: object) -> str:
    with tempfile.TemporaryDirectory() as folder:
        run, rows = Path(folder, "run"), TASK / DATASETS[algo]
        flags += ("--algo", algo, *SCORING) if algo == "grpo" else ()
        areno("train", "--ckpt", model, "--dataset-path", rows, "--save-path", run, *flags)
        settings = json.loads((run / "config.json").read_text())
        assert settings["algo"] == algo
        lines = [*map(json.loads, (run / "metrics.jsonl").read_text().splitlines())]
        best, key = int((run / "best").resolve().name[5:]), settings["ranked_by"][0]
        merged = ""
        if settings["quantize"]:
            areno("export", run, Path(folder, "merged"), "--merge")
            merged = f", and {accuracy(Path(folder, 'merged')):.1%} once merged"
        return (
            f"{len(lines) - 1} steps at {settings['lr']:g}; {key} {lines[0][key]:.3f} -> "
            f"{lines[best][key]:.3f} at step {best}, and {lines[-1][key]:.3f} at the end; "
            f"accuracy {accuracy(run):.1%}{merged}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the runs.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--algos", nargs="+", default=[*DATASETS])
    parser.add_argument("--ways", nargs="+", default=[*WAYS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args, others = parser.parse_known_args()
    print(f"Accuracy before training: {accuracy(args.model):.1%}", flush=True)
    for seed, algo, way in itertools.product(args.seeds, args.algos, args.ways):
        result = learn(args.model, algo, "--seed", seed, *WAYS[way], *others)
        print(f"{algo}, {way}, seed {seed}: {result}", flush=True)
