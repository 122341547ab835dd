"""`areno run` and `areno train`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from areno.cli.command import SettingsCommand
from areno.run.recipe import choose_algorithm


def start_run(
    recipe: Path | None = None, extended: Callable[[Any], Any] = lambda own: own, **flags: Any
) -> None:
    """Runs a training command. `extended` adds the command's own settings to the algorithm's."""
    algorithm = choose_algorithm(recipe, flags, extended=extended)
    from areno.run.loop import execute  # after the settings are checked: this imports torch

    execute(algorithm, may_be_killed=True)


class _WithoutRecipe(SettingsCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0].endswith(".toml"):
            raise click.UsageError(f"For a recipe, use `areno run {args[0]}`.", ctx)
        return super().parse_args(ctx, args)


_NARROWER = "With --algo NAME, --help lists only that algorithm's settings."
run = SettingsCommand(
    "run",
    start_run,
    trains=True,
    params=[click.Argument(["recipe"], type=click.Path(path_type=Path))],
    help="Train a model from RECIPE, a TOML file whose keys are these flags with underscores. "
    f"A flag beats an ARENO_* variable, which beats the recipe. {_NARROWER}",
    examples=(
        "areno init --ckpt MODEL --dataset-path rows.jsonl",
        "areno run recipe.toml --dry-run",
        "areno run recipe.toml --save-path runs/first --resume",
    ),
)
train = _WithoutRecipe(
    "train",
    start_run,
    trains=True,
    help=f"`areno run` without a recipe. {_NARROWER}",
    examples=(
        "areno train --ckpt MODEL --dataset-path sums.jsonl --reward math --max-new-tokens 256",
        "areno train --ckpt MODEL --dataset-path chats.jsonl --lora-rank 16",
    ),
)
train.params = [each for each in run.params if isinstance(each, click.Option)]  # built only once
