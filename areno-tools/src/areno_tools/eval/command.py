"""The command, and its results as text."""

import json
from collections.abc import Iterator
from typing import Any

import click

from areno.internal import printable, reward_parts
from areno_tools.eval.evaluation import evaluate
from areno_tools.eval.settings import EvalConfig


def run(config: EvalConfig, as_json: bool) -> None:
    results = evaluate(config)
    if as_json:
        click.echo(json.dumps(results, indent=2))
    elif "compared" not in results:
        click.echo("\n".join(_lines(results)))
    else:
        each = ({"ckpt": config.ckpt} | results, *results["compared"])
        click.echo("\n\n".join("\n".join([printable(r["ckpt"]), *_lines(r)]) for r in each))


def _interval(ends: list[float] | None, sign: str = "") -> str:
    return f" (95% interval {ends[0]:{sign}.3f} to {ends[1]:{sign}.3f})" if ends else ""


def _lines(results: dict[str, Any]) -> Iterator[str]:
    yield f"{results['samples']} samples of {results['rows']} rows"
    yield f"Mean reward {results['rewards_mean']:.3f}{_interval(results['interval_95'])}"
    passes = {key: share for key, share in results.items() if key.startswith("pass@")}
    for name, mean in (*reward_parts(results).items(), *passes.items()):
        yield f"  {name} {mean:.3f}"
    yield "{response_length:.0f} tokens a response; {truncated_frac:.0%} cut off".format(**results)
    if "difference" in results:
        interval = _interval(results["difference_interval_95"], "+")
        yield f"Paired difference from the first {results['difference']:+.3f}{interval}"
    if failures := results["samples"] - results["scored_samples"]:
        yield (
            f"{failures} samples got no score, and count as the worst: 0, or the lowest reward "
            "seen. If a wrong answer can score less, give that as --failure-reward."
        )
