"""Tries every causal and image-text architecture of `transformers`, at a tiny size.

Each must pass the conformance kit or be refused at load. With no names given, it writes the table
in docs/models.md. Usage: sweep_models.py [--checks CHECK...] [--names CLASS...]
"""

import argparse
import os
import re
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import transformers

from areno import testing
from areno.base.errors import ArenoError
from areno.checkpoint.source import Source
from areno_distributed import worker_group
from helpers import architectures, forked

PAGE = Path(__file__).parents[2] / "docs/models.md"
START, END = "<!-- make sweep writes from here -->", "<!-- to here -->"
PASSES = "Passes", "Passes, with `--tp-size`", "Passes on a native adapter"
UNBUILT, WRONG = "Not tried, as the recipe could not shrink it", "WRONG"
REASONS = {
    "mix tokens outside attention": "tokens mix outside attention",
    "no attention that can be replaced": "its attention cannot be replaced",
    "encoder-decoder": "it is an encoder-decoder model",
    "would be wrong": "the check at load found a difference",
    "own attention mask|not causal|in chunks|attention also takes|one key for each|own way": (
        "its attention is of another kind"
    ),
    "rearranges": "`transformers` rearranges its stored tensors",
    "head|after its last layer|logits differently": "its head is of another kind",
}


def outcome(checks, name):
    """Returns the row of the table that the architecture belongs in, and any details."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    worker_group.get_context = lambda _: forked.CONTEXT
    with tempfile.TemporaryDirectory() as scratch:
        try:
            folder = architectures.save(Path(scratch), name)
        except Exception as error:
            return UNBUILT, repr(error)
        try:
            if reason := architectures.refusal(folder):
                own = (short for words, short in REASONS.items() if re.search(words, reason))
                return f"Refused: {next(own, 'another reason')}", reason
            splits = architectures.can_split(folder)
            for check in checks:
                if check != "tensor_parallel":
                    testing.CHECKS[check](folder)
                elif splits:
                    splits = passes_when_split(folder)
        except Exception:
            return WRONG, traceback.format_exc(limit=-3)
        return PASSES[splits if Source(folder).fallback else 2], ""


def passes_when_split(folder):
    """Returns False if the model's check of itself refuses the split at load."""
    try:
        testing.CHECKS["tensor_parallel"](folder)
    except ArenoError as error:
        if "would be wrong" not in str(error):
            raise
        return False
    return True


def table(found):
    rows = sorted(found, key=lambda row: (row not in PASSES, row == UNBUILT, row))
    lines = [f"With transformers {transformers.__version__}:\n"]
    lines += ["| Outcome | Count | `model_type` |", "|---|---|---|"]
    for row in rows:
        kinds = {getattr(transformers, name).config_class.model_type for name in found[row]}
        lines.append(f"| {row} | {len(found[row])} | {', '.join(sorted(kinds))} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=testing.CHECKS, default=[*testing.CHECKS])
    parser.add_argument("--names", nargs="+")
    parser.add_argument("--processes", type=int, default=min(4, os.cpu_count()))
    args, found = parser.parse_args(), defaultdict(list)
    names = args.names or [name for name in architectures.CLASSES if hasattr(transformers, name)]
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    with ProcessPoolExecutor(args.processes, get_context("spawn")) as pool:
        outcomes = pool.map(partial(outcome, args.checks), names)
        for name, (row, details) in zip(names, outcomes, strict=True):
            print(f"{name}: {row}. {details[-900:]}", flush=True)
            found[row].append(name)
    print({row: len(each) for row, each in found.items()})
    if not args.names and len(args.checks) == len(testing.CHECKS) and WRONG not in found:
        before, _, rest = PAGE.read_text().partition(START)
        PAGE.write_text(f"{before}{START}\n{table(found)}\n{END}{rest.partition(END)[2]}")
    return WRONG in found


if __name__ == "__main__":
    sys.exit(main())
