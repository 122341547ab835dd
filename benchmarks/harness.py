"""Runs each side of a benchmark in a process of its own, so that its peak memory is its own."""

import argparse
import contextlib
import json
import os
import pickle
import re
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

Result = dict[str, Any]  # "seconds" and "tokens" for each step, and "peak_gb"
# Decoding reads half the bytes in bf16, which can make up for products that are this much slower.
_LEAST_BF16_SHARE = 0.5


@dataclass(frozen=True)
class TrlSettings:
    """These settings change TRL's speed, and not its work."""

    precision: str
    attention: str
    micro_batch: int
    packed: bool = False
    continuous: bool = False  # batching, in generation
    unsloth: str | None = None  # the Python of its environment, if it loads the model

    def __str__(self) -> str:
        extras = ", packed" * self.packed + ", continuous batching" * self.continuous
        peer = (
            f"Unsloth, {self.precision}"
            if self.unsloth
            else f"TRL, {self.precision}, {self.attention}"
        )
        return f"{peer}, micro-batch {self.micro_batch}{extras}"

    def run(self, function: str, *arguments: Any) -> Result:
        """Calls a function of trl_side.py with the arguments and these settings."""
        module, python = ("unsloth_side", self.unsloth) if self.unsloth else ("trl_side", None)
        return in_new_process(f"{module}:{function}", *arguments, self, python=python)


def in_new_process(function: str, *arguments: Any, python: str | None = None) -> Result:
    """Calls `function`, which is MODULE:NAME. Another `python` runs in a scratch folder."""
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "call.pickle")).write_bytes(pickle.dumps((function, arguments)))
        variables = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        options: dict[str, Any] = {"cwd": scratch if python else None, "stdout": sys.stderr}
        subprocess.run(
            [python or sys.executable, __file__, file], env=variables, check=True, **options
        )
        return pickle.loads(file.read_bytes())


def _measure(file: Path) -> None:
    function, arguments = pickle.loads(file.read_bytes())
    result = resolve_name(function)(*arguments)
    unit = 1 if sys.platform == "darwin" else 1024
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    file.write_bytes(pickle.dumps(result | {"peak_gb": peak_gb}))


@contextlib.contextmanager
def _train_command(
    rows: list[dict[str, Any]], flags: dict[str, Any]
) -> Iterator[tuple[list[str], Path]]:
    """Yields the arguments that train once over the rows, in order, and the run's folder."""
    with tempfile.TemporaryDirectory() as scratch:
        dataset, folder = Path(scratch, "rows.jsonl"), Path(scratch, "run")
        dataset.write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = flags | {"dataset-path": dataset, "save-path": folder, "epochs": 1, "device": "cpu"}
        flags["eval-share"] = 0
        yield ["train", "--no-shuffle", *(f"--{k}={value}" for k, value in flags.items())], folder


def full_length_responses() -> contextlib.AbstractContextManager[object]:
    """Makes a run ignore the end token, for which it has no flag."""
    from areno.api import SamplingParams

    return patch("areno.settings.groups.SamplingParams", partial(SamplingParams, ignore_eos=True))


def areno_metrics(rows: list[dict[str, Any]], flags: dict[str, Any]) -> list[dict[str, float]]:
    """Runs `areno train`, and returns the lines of its metrics."""
    from areno.cli.main import main

    with _train_command(rows, flags) as (arguments, folder):
        main(arguments, standalone_mode=False)
        return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def predicted_peak_gb(rows: list[dict[str, Any]], flags: dict[str, Any]) -> float:
    with _train_command(rows, flags) as (arguments, _):
        command = [sys.executable, "-m", "areno", *arguments, "--dry-run"]
        output = subprocess.check_output(command, text=True)
    return float(re.findall(r"Peak: about ([\d.]+) GB", output)[0])


def areno_train(rows: list[dict[str, Any]], flags: dict[str, Any], tokens_metric: str) -> Result:
    predicted, steps = predicted_peak_gb(rows, flags), areno_metrics(rows, flags)
    prepared = steps[0]["time/prepare_s"] / len(steps)  # DPO's reference pass
    return {
        "seconds": [step["time/step_s"] + prepared for step in steps],
        "tokens": [step[tokens_metric] for step in steps],
        "computed": [step["train/computed_tokens"] for step in steps],
        "gap": [step["train/logprob_gap_max"] for step in steps if "rollout/entropy" in step],
        "predicted_gb": predicted,
    }


def mean_of(runs: dict[str, list[Result]], key: str) -> float:
    return statistics.mean(value for each in runs.values() for run in each for value in run[key])


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=1, help="turns that each side takes")
    parser.add_argument(
        "--steps", type=int, default=3, help="steps in a turn; AdamW's state exists from the second"
    )
    only = "try only these precisions"
    parser.add_argument("--areno", nargs="+", choices=["float32", "bfloat16"], help=only)
    parser.add_argument("--trl", nargs="+", choices=["float32", "mixed", "bfloat16"], help=only)
    attentions = ["eager", "sdpa"]
    of_trl = "those that TRL tries; with none, it is not run"
    parser.add_argument(
        "--attention", nargs="*", choices=attentions, default=attentions, help=of_trl
    )
    parser.add_argument("--unsloth", metavar="PYTHON", help="also run Unsloth, in this environment")
    parser.add_argument("--quantize", nargs="+", default=[], help="also run AReno's LoRA so")


def peers(args: argparse.Namespace, precisions: list[str], **settings: Any) -> list[TrlSettings]:
    """Returns each peer's settings. Unsloth chooses its own attention."""
    ways = [(attention, None) for attention in args.attention]
    ways += [("sdpa", args.unsloth)] if args.unsloth else []
    return [
        TrlSettings(precision, attention, **settings, unsloth=unsloth)
        for precision in args.trl or precisions
        for attention, unsloth in ways
    ]


def precisions(trains_weights: bool = True) -> tuple[list[str], list[str]]:
    """Returns the precisions in which AReno, and then TRL, might be fastest on this processor.

    TRL's "mixed" is its default: fp32 weights, with products in bf16. Without bf16
    instructions, torch's bf16 products may be many times slower, and then TRL does not try bf16.
    """
    rates = in_new_process("harness:_product_rates")
    print(
        f"torch's products: {rates['float32']:.0f} GFLOP/s in fp32, {rates['bfloat16']:.0f} in bf16"
    )
    if rates["bfloat16"] < _LEAST_BF16_SHARE * rates["float32"]:
        # AReno stores frozen weights in bf16 anyway.
        return ["float32", "bfloat16"] if trains_weights else ["float32"], ["float32"]
    return ["float32", "bfloat16"], ["float32", "mixed", "bfloat16"]


def report_floor(checkpoint: str, seconds: Callable[[Any], float]) -> None:
    """Prints the least time for a step, which `seconds` works out from a `floors.Floor`."""
    from floors import Floor  # only now, as a side's process would inherit this one's peak memory

    floor = Floor.of(checkpoint)
    print(f"The floor is {seconds(floor):.1f} s, at a {floor}")


def _product_rates() -> Result:
    import torch

    import floors

    return {
        name: floors.gemm("cpu", getattr(torch, name), side=768) / 1e9
        for name in ("float32", "bfloat16")
    }


def report(ours: dict[str, list[Result]], theirs: dict[str, list[Result]]) -> float:
    """Prints each side's settings and ours against the fastest peer's. Returns our least time."""
    own = {name: summarise(name, runs) for name, runs in ours.items()}
    (seconds, peak), peer = min((summarise(*each), each[0]) for each in theirs.items())
    for name, (our_seconds, our_peak) in own.items():
        print(
            f"{name}: {seconds / our_seconds:.2f}x {peer}, in {our_peak / peak:.0%} of the memory"
        )
        if gaps := [gap for run in ours[name] for gap in run["gap"]]:
            print(f"    Its sampler and trainer differ by at most {max(gaps)}")
    return min(own.values())[0]


def summarise(name: str, runs: list[Result]) -> tuple[float, float]:
    seconds = [step for run in runs for step in run["seconds"]]
    tokens = statistics.mean(count for run in runs for count in run["tokens"])
    median, peak = statistics.median(seconds), max(run["peak_gb"] for run in runs)
    each = " ".join(f"{step:.1f}" for step in seconds)
    print(f"{name}: {median:.1f} s a step (median of {each}), {peak:.2f} GB, {tokens:.0f} tokens")
    if predicted := runs[0].get("predicted_gb"):
        print(f"    --dry-run predicts {predicted:.2f} GB: {predicted / peak - 1:+.0%}")
    return median, peak


if __name__ == "__main__":
    _measure(Path(sys.argv[1]))
