"""Command-line flags, built from the fields of settings classes."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from areno.base.errors import ArenoError
from areno.base.secrets import expanded
from areno.chat.nesting import too_deep
from areno.plugins.registry import hints
from areno.run.recipe import beside, config_types, load_algorithm, read_recipe, settle
from areno.settings.groups import flag, validated
from areno.settings.other_names import WITHOUT_EFFECT
from areno.settings.run import CHOSEN, RolloutConfig, RunConfig

_METAVARS: dict[Any, str] = {int: "N", float: "X", Path: "PATH", str: "TEXT"}


def options_of(
    settings: type[BaseModel] | None, standalone: bool, trains: bool
) -> dict[str, click.Option]:
    """Returns a `SettingsCommand`'s flags, by their keys."""
    options = {str(each.name): each for each in _run_options()} if trains else {}
    inherited = RolloutConfig.model_fields if trains else {}
    for key, field in _required_first(settings).items() if settings else ():
        if key not in inherited or field.description != inherited[key].description:
            options[key] = _option(key, field, _default_note(field), standalone)
    left_out = getattr(settings, "keys_without_flags", ())
    return {key: each for key, each in options.items() if key not in left_out}


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value not in (None, ())}


def read_settings(settings: Any, flags: dict[str, Any], standalone: bool) -> Any:
    if not standalone:
        return settle(settings, flags)
    try:
        return validated(settings, flags)
    except ArenoError as error:
        raise click.UsageError(str(error)) from error


def _named_algorithm(args: list[str]) -> str:
    """Returns the algorithm that --algo, its variable or a recipe in `args` names, or ""."""
    named = [os.environ.get("ARENO_ALGO")]
    with suppress(ArenoError):
        for recipe in (Path(word) for word in args[:1] if word.endswith(".toml")):
            named.insert(0, beside(recipe.parent, str(read_recipe(recipe).get("algo", ""))))
    words = [part for word in args for part in word.split("=", word.startswith("--"))]
    named += [value for option, value in pairwise(words) if option == "--algo"]
    return next(filter(None, reversed(named)), "")


def options_of_own_algorithm(args: list[str], known: Collection[str]) -> list[click.Option]:
    """Returns the further flags of an algorithm that `args` name as FILE:CLASS. Its file runs only
    if they ask for help, or have a flag that is not `known`."""
    flags = {word.partition("=")[0] for word in args if word.startswith("--")}
    if flags <= {*known} or ":" not in (name := _named_algorithm(args)):
        return []
    fields = load_algorithm(expanded(name)).config_type.model_fields
    return [
        _option(k, field, _default_note(field))
        for k, field in fields.items()
        if flag(k) not in known
    ]


def keys_of_other_algorithms(args: list[str]) -> set[str]:
    """Returns the settings that the algorithm lacks, if `args` name an installed one."""
    types = config_types()
    if not (own := types.get(_named_algorithm(args).lower())):
        return set()
    return {key for each in types.values() for key in each.model_fields} - {*own.model_fields}


def _option(key: str, field: FieldInfo, notes: list[str], standalone: bool = False) -> click.Option:
    """Builds the flag for `field`. Its value stays text, or is None if the flag is not given,
    because the settings parse values and hold the defaults. If `standalone`, click does both."""
    names, kind, text = flag(key), field.annotation, field.description
    form: dict[str, Any] = {}
    if get_origin(kind) is tuple:
        form = {"multiple": True}
    elif get_origin(kind) is Literal:
        choices = get_args(kind)
        form = {"metavar": "|".join(choices), "type": click.Choice(choices) if standalone else None}
    elif get_origin(kind) is dict:
        form = {"metavar": "JSON", "type": _json}
    else:
        while get_args(kind):  # through `X | None` and `Annotated[X, ...]`
            kind = get_args(kind)[0]
        if kind is bool:  # a switch that is left out must not count as given
            form = {"is_flag": True, "default": None}
            if not standalone or field.default:
                names += f"/{flag(f'no_{key}')}"
        else:
            form = {"metavar": _METAVARS.get(kind, "TEXT")}
    if standalone:
        form["required"] = field.is_required()
        if isinstance(field.default, int | float | str) and field.default is not False:
            form |= {"default": field.default, "show_default": True}
    elif notes:
        text = f"{text or ''}  [{'; '.join(notes)}]"
    return click.Option([names], help=text, **form)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep("It") from None
    except ValueError:
        raise ValueError(f"""{text:.200} is not JSON, such as '{{"name": 0.1}}'.""") from None


def _run_options() -> Iterator[click.Option]:
    """Yields the flags of `areno run`: those of every installed algorithm."""
    fields = _required_first(RunConfig)
    users: dict[str, list[str]] = {}
    types = config_types()
    known = {name for names in hints()["algorithms"].values() for name in names}
    # The first algorithm with a key defines its flag, so a new plugin changes no stock flag.
    for algo in sorted(types, key=lambda name: name not in known):
        for key, field in types[algo].model_fields.items():
            if key not in RunConfig.model_fields:
                fields.setdefault(key, field)
                users.setdefault(key, []).append(algo)

    for key, field in fields.items():
        notes = (
            [_scope(users[key], list(types))] if 0 < len(users.get(key, ())) < len(types) else []
        )
        if any(t.model_fields.get(key, field).default != field.default for t in types.values()):
            notes.append(_defaults(key, types))
        elif key != "algo":
            notes += _default_note(field)
        yield _option(key, field, notes)
    for key, is_switch in WITHOUT_EFFECT.items():
        yield click.Option([flag(key)], is_flag=is_switch, default=None, hidden=True)


def _defaults(key: str, types: dict[str, type[RunConfig]]) -> str:
    """Returns the setting's usual default, and then each algorithm that has another."""
    users: dict[str, list[str]] = {}
    for algo, kind in types.items():
        if field := kind.model_fields.get(key):
            default = "none" if field.default is None else str(field.default)
            users.setdefault(default, []).append(algo)
    usual, *others = sorted(users, key=lambda default: -len(users[default]))
    exceptions = (f"{default} for {', '.join(users[default])}" for default in others)
    return "; ".join([f"default: {usual}", *exceptions])


def _scope(users: list[str], every: list[str]) -> str:
    others = [algo for algo in every if algo not in users]
    return f"not {', '.join(others)}" if 0 < len(others) < len(users) else ", ".join(users)


def _default_note(field: FieldInfo) -> list[str]:
    if field.is_required():
        return ["required"]
    is_chosen = field.default_factory or CHOSEN in field.metadata
    return [] if is_chosen or field.default in (None, {}, ()) else [f"default: {field.default}"]


def _required_first(settings: type[BaseModel]) -> dict[str, FieldInfo]:
    return dict(sorted(settings.model_fields.items(), key=lambda item: not item[1].is_required()))
