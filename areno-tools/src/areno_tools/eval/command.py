"""The command, and its results as text."""

import json
from collections.abc import Iterator
from typing import Any

import click

from areno.internal import reward_parts
from areno_tools.eval.evaluation import evaluate
from areno_tools.eval.settings import EvalConfig


def run(config: EvalConfig, as_json: bool) -> None:
    results = evaluate(config)
    click.echo(json.dumps(results, indent=2) if as_json else "\n".join(_lines(results)))


def _lines(results: dict[str, Any]) -> Iterator[str]:
    yield f"{results['samples']} samples of {results['rows']} rows"
    interval = (
        " (95% interval {:.3f} to {:.3f})".format(*results["interval_95"])
        if results["interval_95"]
        else ""
    )
    yield f"Mean reward {results['rewards_mean']:.3f}{interval}"
    passes = {key: share for key, share in results.items() if key.startswith("pass@")}
    for name, mean in (*reward_parts(results).items(), *passes.items()):
        yield f"  {name} {mean:.3f}"
    yield "{response_length:.0f} tokens a response; {truncated_frac:.0%} cut off".format(**results)
    if failures := results["samples"] - results["scored_samples"]:
        yield (
            f"{failures} samples got no score, and count as the worst: 0, or the lowest reward "
            "seen. If a wrong answer can score less, give that as --failure-reward."
        )
