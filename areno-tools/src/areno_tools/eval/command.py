"""`areno eval`."""

import json
from collections.abc import Iterator
from typing import Any

import click

from areno.cli.command import SettingsCommand, examples
from areno.cli.flags import given, options_of
from areno.run.recipe import settle
from areno.settings.run import EvalConfig


def _evaluate(as_json: bool, **flags: Any) -> None:
    config = settle(EvalConfig, given(flags))
    from areno.run.evaluate import evaluate

    results = evaluate(config)
    click.echo(json.dumps(results, indent=2) if as_json else "\n".join(_lines(results)))


def _lines(results: dict[str, Any]) -> Iterator[str]:
    from areno.rollout.samples import reward_parts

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


command = SettingsCommand(
    "eval",
    callback=_evaluate,
    params=[
        *options_of(EvalConfig),
        click.Option(["--json", "as_json"], is_flag=True, help="Print the results as JSON."),
    ],
    help="Score a model on every row of a dataset: the mean reward, its interval, and pass@k.",
    epilog=examples("areno eval --ckpt runs/first --dataset-path test.jsonl --reward math"),
)
