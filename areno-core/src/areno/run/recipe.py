"""Settles a run's settings: flags beat `ARENO_*` variables, which beat the recipe."""

import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import EnvSettingsSource

from areno.errors import ArenoError, did_you_mean
from areno.registry import hints, installed
from areno.run.algorithm import Algorithm
from areno.run.config import MAYBE_PATH, RunConfig, flag
from areno.run.text import read_text


def config_types() -> dict[str, type[RunConfig]]:
    """By algorithm. One that cannot load is left out here, and explains itself when chosen."""
    types = {}
    for name in installed().names("algorithms"):
        with suppress(ArenoError):
            types[name] = installed().load("algorithms", name).config_type
    return types


def choose_algorithm(recipe_path: Path | None, flags: Mapping[str, Any]) -> Algorithm[Any]:
    recipe = _read_recipe(recipe_path) if recipe_path else {}
    named = flags.get("algo", os.environ.get("ARENO_ALGO") or recipe.get("algo"))
    name = str(hints()["default_algorithm"] if named is None else named).lower()
    algorithm_type: type[Algorithm[Any]] = installed().load("algorithms", name)
    config_type = algorithm_type.config_type

    for key in flags:
        _check_key(key, flag(key), name, config_type)
    for key, value in recipe.items():
        assert recipe_path is not None
        if isinstance(value, dict) and not key.endswith("_params"):
            raise ArenoError(f"{recipe_path} has a table [{key}]. Put its keys at the top level.")
        _check_key(key, f"'{key}' in {recipe_path}", name, config_type)
        recipe[key] = _recipe_value(config_type, key, value, recipe_path)

    _check_variables()
    variables = EnvSettingsSource(config_type)()
    origins = {key: f"'{key}' in {recipe_path}" for key in recipe}
    origins |= {key: f"ARENO_{key.upper()}" for key in variables}
    origins |= {key: flag(key) for key in flags}
    try:
        return algorithm_type(config_type(**(recipe | variables | dict(flags) | {"algo": name})))
    except ValidationError as error:
        raise ArenoError("\n".join(_explain(e, origins) for e in error.errors())) from error


def _read_recipe(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path, "recipe"))
    except tomllib.TOMLDecodeError as error:
        raise ArenoError(f"{path} is not valid TOML: {error}") from error
    recipe = {}
    for written, value in table.items():
        if (key := written.replace("-", "_")) in recipe:
            raise ArenoError(f"{path} sets '{key}' twice. Keep one.")
        recipe[key] = value
    return recipe


def _check_variables() -> None:
    """Others may use the prefix too, so only a near miss of a setting's name is an error."""
    known = {
        f"ARENO_{key.upper()}" for kind in config_types().values() for key in kind.model_fields
    }
    for variable in os.environ:
        unknown = variable.startswith("ARENO_") and variable.upper() not in known
        if unknown and (suggestion := did_you_mean(variable, known, cutoff=0.9)):
            raise ArenoError(f"Unknown variable {variable}.{suggestion}")


def _check_key(key: str, label: str, algo: str, config_type: type[RunConfig]) -> None:
    if key in config_type.model_fields:
        return
    if users := [name for name, other in config_types().items() if key in other.model_fields]:
        raise ArenoError(f"{label} does not apply to {algo}. It is for {', '.join(users)}.")
    suggestion = did_you_mean(key, config_type.model_fields)
    raise ArenoError(f"Unknown key {label}.{suggestion or ' `areno run --help` lists the keys.'}")


def _recipe_value(config_type: type[RunConfig], key: str, value: Any, recipe: Path) -> Any:
    """A recipe's paths are relative to its own folder, so that it runs from anywhere."""
    field = config_type.model_fields[key]
    types = (field.annotation, *get_args(field.annotation))
    if isinstance(value, bool) and bool not in types:
        raise ArenoError(f"'{key}' in {recipe} cannot be true or false.")
    if not isinstance(value, str):
        return value
    beside = recipe.parent / Path(value).expanduser()
    marks = [*field.metadata, *(mark for kind in types for mark in get_args(kind))]
    looks_local = beside.exists() or value.startswith(".") or ".py" in value
    is_local = MAYBE_PATH in marks and looks_local
    return str(beside) if Path in types or is_local else value


def _explain(error: ErrorDetails, origins: Mapping[str, str]) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message
    key = str(error["loc"][0])
    if error["type"] == "missing":
        return f"{flag(key)} is required: give the flag, or set '{key}' in a recipe."
    return f"{origins.get(key, flag(key))} cannot be {error['input']!r}. {message}."
