"""`areno run` and `areno train`, with flags generated from the installed algorithms' settings."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from areno.registry import hints
from areno.run.config import RunConfig, flag
from areno.run.recipe import choose_algorithm, config_types

_METAVARS = {int: "N", float: "X", Path: "PATH", str: "TEXT"}


def _options() -> Iterator[click.Option]:
    fields = dict(RunConfig.model_fields)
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
        elif field.is_required():
            notes.append("required")
        elif any(t.model_fields.get(key, field).default != field.default for t in types.values()):
            notes.append("default: by algorithm")
        elif field.default not in (None, {}):
            notes.append(f"default: {field.default}")
        text = f"{field.description or ''}  [{'; '.join(notes)}]" if notes else field.description
        yield _option(key, field, text)


def _scope(users: list[str], every: list[str]) -> str:
    others = [algo for algo in every if algo not in users]
    return f"not {', '.join(others)}" if 0 < len(others) < len(users) else ", ".join(users)


def _option(key: str, field: FieldInfo, text: str | None) -> click.Option:
    """Values stay text, and None means not given: the config parses them and has the defaults."""
    kind: Any = field.annotation
    if get_origin(kind) is Literal:
        return click.Option([flag(key)], metavar="|".join(get_args(kind)), help=text)
    if get_origin(kind) is dict:
        return click.Option([flag(key)], type=json.loads, metavar="JSON", help=text)
    while get_args(kind):  # through `X | None` and `Annotated[X, ...]`
        kind = get_args(kind)[0]
    if kind is bool:
        return click.Option([f"{flag(key)}/{flag(f'no_{key}')}"], default=None, help=text)
    return click.Option([flag(key)], metavar=_METAVARS.get(kind, "TEXT"), help=text)


def _start(recipe: Path | None = None, **flags: Any) -> None:
    given = {key: value for key, value in flags.items() if value is not None}
    choose_algorithm(recipe, given).launch()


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
