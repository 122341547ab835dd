"""Resolves settings: flags override `ARENO_*` variables, and both override the recipe."""

import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic_settings import EnvSettingsSource

from areno.base.errors import ArenoError, did_you_mean
from areno.base.records import SETTINGS_FILE, SettingsHeader, given_settings
from areno.base.secrets import HIDDEN, expanded, names_variable
from areno.base.text import read_text
from areno.chat.nesting import shallow, too_deep
from areno.plugins.registry import installed
from areno.plugins.usercode import find_function, is_registered_name
from areno.rewards.spec import RewardSpec
from areno.run.algorithm import Algorithm
from areno.run.storage.foreign import refuse_unasked
from areno.run.suited_algorithm import suited_algorithm
from areno.settings.groups import MAYBE_PATH, ModelSettings, flag, validated, with_variables
from areno.settings.other_names import answer_for, ignore_if_original
from areno.settings.run import LENGTH_KEYS, RunConfig
from areno.settings.stored import REWARD_KEYS, stored_settings

S = TypeVar("S", bound=ModelSettings)
_FILE_SUFFIX = re.compile(r"\.[a-z]+$")


def load_algorithm(name: str) -> type[Algorithm[Any]]:
    """Loads an installed algorithm, or the class that `name` gives as FILE:CLASS."""
    if name.endswith(".py"):
        raise ArenoError(f"Name the algorithm's class too, as in --algo {name}:CLASS.")
    if name not in installed().names("algorithms") and name in installed().names("losses"):
        raise ArenoError(f"'{name}' is a loss. Give it as --loss {name}, beside an --algo.")
    found = find_function("algorithms", name) if name else installed().load("algorithms", name)
    if not (_is_kind_of(found, Algorithm) and _is_kind_of(found.config_type, RunConfig)):
        raise ArenoError(
            f"The algorithm '{name}' must subclass Algorithm, and its config_type RunConfig."
        )
    if taken := SettingsHeader.__required_keys__ & found.config_type.model_fields.keys():
        raise ArenoError(f"The algorithm '{name}' must rename its setting '{min(taken)}'.")
    return found


def _is_kind_of(found: Any, base: type) -> bool:
    return isinstance(found, type) and issubclass(found, base)


def installed_algorithms() -> dict[str, type[Algorithm[Any]]]:
    """Returns the installed algorithms. One that cannot load is reported only when it is named."""
    found = {}
    for name in installed().names("algorithms"):
        with suppress(ArenoError):
            found[name] = load_algorithm(name)
    return found


def config_types() -> dict[str, type[RunConfig]]:
    return {name: each.config_type for name, each in installed_algorithms().items()}


def choose_algorithm(
    recipe_path: Path | None,
    flags: Mapping[str, Any],
    label: Callable[[str], str] = flag,
    extended: Callable[[type[RunConfig]], type[RunConfig]] = lambda own: own,
) -> Algorithm[Any]:
    """Builds the configured algorithm. `label` gives the caller's spelling of a flag's key, and
    `extended` adds a command's own settings to the algorithm's."""
    recipe = read_recipe(recipe_path) if recipe_path else {}
    base = recipe_path.parent if recipe_path else Path()
    if not recipe_path and flags.get("resume") and "ckpt" not in flags and flags.get("save_path"):
        recipe_path = Path(expanded(str(flags["save_path"]))).expanduser() / SETTINGS_FILE
        recipe, base = _settings_to_resume(recipe_path, {*flags, *_variables()}, label)
    named = flags.get("algo", os.environ.get("ARENO_ALGO") or recipe.get("algo"))
    name, reason = (str(named), "") if named is not None else _suited(recipe, base, flags)
    if is_registered_name(expanded(name)):
        name = expanded(name).lower()
    elif name and named is recipe.get("algo"):
        name = beside(base, name)
    algorithm_type = load_algorithm(expanded(name) if names_variable(name) else name)
    config_type = extended(algorithm_type.config_type)

    flags = {k: v for k, v in flags.items() if _applies(k, label(k), name, config_type)}
    origins = {key: f"'{key}' in {recipe_path}" for key in recipe}
    for key, value in list(recipe.items()):
        if isinstance(value, dict) and key not in config_type.model_fields:
            raise ArenoError(f"{recipe_path} has a table [{key}]. Put its keys at the top level.")
        if _applies(key, origins[key], name, config_type):
            recipe[key] = _recipe_value(config_type, key, value, base, origins[key])
        else:
            del recipe[key]
    algorithm = algorithm_type(settle(config_type, {**flags, "algo": name}, label, recipe, origins))
    algorithm._why_chosen = reason
    return algorithm


def _settings_to_resume(
    path: Path, given_now: Collection[str], label: Callable[[str], str]
) -> tuple[dict[str, Any], Path]:
    stored, base = given_settings(path)
    needed = stored.keys() - given_now
    if hidden := sorted(key for key in needed if HIDDEN in str(stored[key])):
        raise ArenoError(
            f"{', '.join(map(label, hidden))} may have held a secret, and was not saved. Give it "
            "again. A value that is written as '${NAME}' is read from that variable, and is saved."
        )
    refuse_unasked(path.parent, stored, needed)
    return stored, base


def _variables() -> dict[str, str]:
    return {
        name.removeprefix("ARENO_").lower(): value
        for name, value in os.environ.items()
        if name.startswith("ARENO_") and value
    }


def _suited(recipe: Mapping[str, Any], base: Path, flags: Mapping[str, Any]) -> tuple[str, str]:
    paths = {"dataset_path", "dataset_loader_fn"} & recipe.keys()
    given = {**recipe, **{key: beside(base, str(recipe[key])) for key in paths}}
    given = with_variables(given | _variables() | {**flags}, {})
    return suited_algorithm(installed_algorithms(), given)


def settle(
    config_type: type[S],
    flags: Mapping[str, Any],
    label: Callable[[str], str] = flag,
    recipe: Mapping[str, Any] | None = None,
    origins: Mapping[str, str] | None = None,
) -> S:
    _check_variables()
    try:
        found = EnvSettingsSource(config_type)()
    except RecursionError:
        raise too_deep("An ARENO_* variable") from None
    variables = {k: v for k, v in found.items() if k not in config_type.keys_without_variables}
    origins = {**(origins or {})} | {key: f"ARENO_{key.upper()}" for key in variables}
    origins |= {key: label(key) for key in flags}
    config = validated(config_type, reduce(_overridden, (variables, flags), recipe or {}), origins)
    stored_settings(config)  # it declares the secrets, which no later error then quotes
    return config


def _overridden(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> Mapping[str, Any]:
    """A setting also replaces any earlier one that says the same thing in another way."""
    replaced: set[str] = set()
    for keys in (LENGTH_KEYS, ("eval_share", "eval_dataset_path")):
        replaced |= {*keys} if later.keys() & keys else set()
    if "eval_share" in replaced and "eval_share" in earlier:
        replaced.add("eval_rows")  # it was a limit on that share
    if "max_steps" in replaced and earlier.get("lr_decay_steps") == earlier.get("max_steps"):
        replaced.add("lr_decay_steps")
    return {**{key: value for key, value in earlier.items() if key not in replaced}, **later}


def read_recipe(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path, "recipe"))
    except tomllib.TOMLDecodeError as error:
        raise ArenoError(f"{path} is not valid TOML: {error}") from error
    except RecursionError:
        raise too_deep(str(path)) from None
    recipe = {}
    for written, value in shallow(table, str(path)).items():
        if (key := written.replace("-", "_")) in recipe:
            raise ArenoError(f"{path} sets '{key}' twice. Keep one.")
        recipe[key] = value
    return recipe


def _check_variables() -> None:
    """Refuses near misses of a setting's name. Other `ARENO_*` variables may be someone else's."""
    known = {
        f"ARENO_{key.upper()}" for kind in config_types().values() for key in kind.model_fields
    }
    for variable in os.environ:
        unknown = variable.startswith("ARENO_") and variable.upper() not in known
        if unknown and (suggestion := did_you_mean(variable, known, cutoff=0.9)):
            raise ArenoError(f"Unknown variable {variable}.{suggestion}")


def _applies(key: str, label: str, algo: str, config_type: type[RunConfig]) -> bool:
    """Returns whether the algorithm has the setting `key`. Raises, unless it may be ignored."""
    if key in config_type.model_fields:
        return True
    if ignore_if_original(key, label, f"with {algo}"):
        return False
    if users := [name for name, other in config_types().items() if key in other.model_fields]:
        raise ArenoError(f"{label} does not apply to {algo}. It is for {', '.join(users)}.")
    keys = config_type.model_fields
    suggestion = answer_for(key, keys, str) or did_you_mean(key, keys)
    raise ArenoError(f"Unknown key {label}.{suggestion or ' `areno run --help` lists the keys.'}")


def _recipe_value(
    config_type: type[RunConfig], key: str, value: Any, base: Path, origin: str
) -> Any:
    """Resolves a path in `value` against the recipe's folder, so a recipe runs from anywhere."""
    field = config_type.model_fields[key]
    types = (field.annotation, *get_args(field.annotation))
    if isinstance(value, bool) and bool not in types:
        raise ArenoError(f"{origin} cannot be true or false.")
    if key in REWARD_KEYS and isinstance(value, str | list):
        texts = [value] if isinstance(value, str) else value
        return [str(RewardSpec.parse(str(text), base).relative_to(base)) for text in texts]
    if key == "mix" and isinstance(value, str | list):
        terms = (
            str(text).rpartition("*") for text in ([value] if isinstance(value, str) else value)
        )
        return [weight + star + beside(base, path.strip()) for weight, star, path in terms]
    if not isinstance(value, str) or value.startswith("${"):
        return value
    if Path in types:
        return str(base / Path(value).expanduser())
    marks = [*field.metadata, *(mark for kind in types for mark in get_args(kind))]
    return beside(base, value) if MAYBE_PATH in marks else value


def beside(base: Path, name: str) -> str:
    stem = expanded(name).partition(":")[0]
    looks_local = (base / stem).exists() or name.startswith(".") or _FILE_SUFFIX.search(stem)
    is_elsewhere = name.startswith("${") or "://" in name
    return str(base / Path(name).expanduser()) if looks_local and not is_elsewhere else name
