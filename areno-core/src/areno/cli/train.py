"""`areno run` and `areno train`, with flags generated from the installed algorithms' settings."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from areno.cli.flags import default_note, given, option
from areno.registry import hints
from areno.run.config import RunConfig
from areno.run.recipe import choose_algorithm, config_types


def _options() -> Iterator[click.Option]:
    fields = {"algo": RunConfig.model_fields["algo"], **RunConfig.model_fields}
    users: dict[str, list[str]] = {}
    for algo, config_type in (types := config_types()).items():
        for key, field in config_type.model_fields.items():
            if key not in RunConfig.model_fields:
                fields.setdefault(key, field)
                users.setdefault(key, []).append(algo)

    for key, field in fields.items():
        notes = [_scope(users[key], list(types))] if key in users else []
        if key == "algo":
            notes.append(f"default: {hints()['default_algorithm']}")
        elif any(t.model_fields.get(key, field).default != field.default for t in types.values()):
            notes.append("default: by algorithm")
        else:
            notes += default_note(field)
        yield option(key, field, notes)


def _scope(users: list[str], every: list[str]) -> str:
    others = [algo for algo in every if algo not in users]
    return f"not {', '.join(others)}" if 0 < len(others) < len(users) else ", ".join(users)


def _start(recipe: Path | None = None, **flags: Any) -> None:
    choose_algorithm(recipe, given(flags)).launch()


run = click.Command(
    "run",
    callback=_start,
    params=[click.Argument(["recipe"], type=click.Path(path_type=Path)), *_options()],
    help="Train a model from RECIPE, a TOML file whose keys are these flags with underscores. "
    "A flag beats an ARENO_* variable, which beats the recipe.",
)
train = click.Command(
    "train", callback=_start, params=run.params[1:], help="`areno run` without a recipe."
)
