"""These helpers interrupt a run at a chosen call, and compare what two runs saved."""

import hashlib
import itertools
from pathlib import Path

from helpers.commands import lines

RUN = "run recipe.toml --reward-in-process"
EVALUATED = "--eval-rows 2 --eval-interval"


def tensors(run):
    """The weights, and the optimizers' and the critic's tensors."""
    (weights,) = Path(run, "final").glob("*.safetensors")
    (state,) = Path(run, "final/resume").glob("*.safetensors")
    assert state.stat().st_size > weights.stat().st_size / 2
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in (weights, state)]


def logs(run):
    metrics = [
        {k: v for k, v in line.items() if not k.startswith("time/")}
        for line in lines(f"{run}/metrics.jsonl")
    ]
    return metrics, Path(run, "samples.jsonl").exists() and lines(f"{run}/samples.jsonl")


def at_call(monkeypatch, owner, name, call, action):
    original, calls = getattr(owner, name), itertools.count(1)

    def wrapper(*arguments, **options):
        if next(calls) == call:
            action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapper)
