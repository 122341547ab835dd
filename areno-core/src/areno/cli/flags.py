"""This module makes command-line flags from the fields of settings."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from areno.chat.nesting import too_deep
from areno.settings.groups import flag
from areno.settings.run import CHOSEN

_METAVARS = {int: "N", float: "X", Path: "PATH", str: "TEXT"}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep("It") from None
    except ValueError:
        raise ValueError(f"""{text:.200} is not JSON, such as '{{"name": 0.1}}'.""") from None


def option(key: str, field: FieldInfo, notes: list[str]) -> click.Option:
    """Builds the flag for `field`. Its value stays text, or is None if the flag is not given,
    because the config parses values and holds the defaults."""
    text = f"{field.description or ''}  [{'; '.join(notes)}]" if notes else field.description
    kind: Any = field.annotation
    if get_origin(kind) is tuple:
        return click.Option([flag(key)], multiple=True, help=text)
    if get_origin(kind) is Literal:
        return click.Option([flag(key)], metavar="|".join(get_args(kind)), help=text)
    if get_origin(kind) is dict:
        return click.Option([flag(key)], type=_json, metavar="JSON", help=text)
    while get_args(kind):  # through `X | None` and `Annotated[X, ...]`
        kind = get_args(kind)[0]
    if kind is bool:
        return click.Option([f"{flag(key)}/{flag(f'no_{key}')}"], default=None, help=text)
    return click.Option([flag(key)], metavar=_METAVARS.get(kind, "TEXT"), help=text)


def options_of(config_type: type[BaseModel], without: Collection[str] = ()) -> list[click.Option]:
    fields = required_first(config_type.model_fields)
    return [option(key, field, default_note(field)) for key, field in fields if key not in without]


def standalone_options(config_type: type[BaseModel], variables: set[str]) -> Iterator[click.Option]:
    """Yields the flags of a command that has no recipe, so that click can hold their defaults.

    Only the keys in `variables` are also read from `ARENO_*`.
    """
    for key, field in required_first(config_type.model_fields):
        form: dict[str, Any] = {
            "required": field.is_required(),
            "is_flag": field.annotation is bool,
        }
        if get_origin(field.annotation) is tuple:
            form["multiple"] = True
        if field.default is False:  # a switch that is left out must not count as given
            form["default"] = None
        elif isinstance(field.default, int | float | str):
            form |= {"default": field.default, "show_default": True}
        if get_origin(field.annotation) is Literal:
            form["type"] = click.Choice(get_args(field.annotation))
        if key in variables:
            form |= {"envvar": f"ARENO_{key.upper()}", "show_envvar": True}
        metavar = option(key, field, []).metavar
        yield click.Option([flag(key)], metavar=metavar, help=field.description, **form)


def default_note(field: FieldInfo) -> list[str]:
    if field.is_required():
        return ["required"]
    is_chosen = field.default_factory or CHOSEN in field.metadata
    return [] if is_chosen or field.default in (None, {}, ()) else [f"default: {field.default}"]


def required_first(fields: dict[str, FieldInfo]) -> list[tuple[str, FieldInfo]]:
    return sorted(fields.items(), key=lambda item: not item[1].is_required())


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value not in (None, ())}
