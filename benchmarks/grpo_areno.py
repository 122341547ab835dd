"""AReno's side of the GRPO benchmark: the `areno train` command, with its defaults."""

import json
import tempfile
from pathlib import Path

import grpo_work as work
from areno.cli.main import main


def reward_fn(example: dict[str, str], completions: list[str]) -> list[float]:
    return [work.score(completion) for completion in completions]


def run(questions: list[str]) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as scratch:
        dataset, folder = Path(scratch, "questions.jsonl"), Path(scratch, "run")
        dataset.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in questions))
        flags = {
            "algo": "grpo",
            "ckpt": work.MODEL,
            "dataset-path": dataset,
            "reward-fn-path": __file__,
            "save-path": folder,
            "epochs": 1,
            "batch-size": work.PROMPTS,
            "n-samples": work.SAMPLES,
            "max-new-tokens": work.NEW_TOKENS,
            "lr": work.LR,
        }
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        main(["train", "--no-shuffle", *arguments], standalone_mode=False)
        steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return {
        "seconds": [step["time/step_s"] for step in steps],
        "generated_tokens": [step["rollout/generated_tokens"] for step in steps],
    }
