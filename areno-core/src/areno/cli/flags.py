"""Flags made from settings."""

import json
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from areno.run.settings import flag

_METAVARS = {int: "N", float: "X", Path: "PATH", str: "TEXT"}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise ValueError(f"""{text} is not JSON, such as '{{"name": 0.1}}'.""") from None


def option(key: str, field: FieldInfo, notes: list[str]) -> click.Option:
    """Values stay text, and None means not given: the config parses them and has the defaults."""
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


def default_note(field: FieldInfo) -> list[str]:
    if field.is_required():
        return ["required"]
    return (
        []
        if field.default_factory or field.default in (None, {}, ())
        else [f"default: {field.default}"]
    )


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value not in (None, ())}
