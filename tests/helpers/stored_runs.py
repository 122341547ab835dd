"""Runs' folders written by hand, for logs that real training would not give on demand."""

import json
from pathlib import Path

from helpers.commands import write_rows


def store_run(name, metrics, samples=(), state="finished", **settings):
    (folder := Path(name)).mkdir(parents=True)
    header = {"format_version": 2, "id": name, "directory": str(Path.cwd()), "given": [*settings]}
    (folder / "config.json").write_text(json.dumps(header | {"algo": "grpo", "seed": 0} | settings))
    status = {"state": state, "step": metrics[-1]["step"], "time": 1e9}
    (folder / "status.json").write_text(json.dumps(status))
    write_rows(folder / "metrics.jsonl", metrics)
    write_rows(folder / "samples.jsonl", samples)


def held_out(step, rewards, first=0):
    """One sample a reward. Their prompts are numbered from `first`, and their rows from 0."""
    own = {"step": step, "split": "eval", "completion": "text"}
    return [
        own | {"group": row, "row": row, "prompt": f"question {first + row}", "reward": reward}
        for row, reward in enumerate(rewards)
    ]
