"""Turns settings into the text that is stored, and picks the part of it that may be shared.

AReno cannot tell a key from other text. It therefore stores no text that it only passes on to
other code, such as a reward's argument, unless that text names a variable or a file.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from areno.base.records import SettingsHeader
from areno.base.secrets import HIDDEN, REFERENCE, declare_secret, map_texts, names_variable
from areno.data.layouts import NAMEABLE_KEYS
from areno.plugins.usercode import split_target
from areno.rewards.spec import RewardSpec
from areno.settings.groups import MAYBE_PATH, NOT_SECRET, ModelSettings
from areno.settings.run import RewardConfig

REWARD_KEYS = ("reward", "eval_reward")
_DATASET_KEYS = ("dataset_path", "eval_dataset_path", "mix")
_COLUMN_KEYS = {f"{key}_key" for key in NAMEABLE_KEYS}
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+(@[\w./-]+)?(:[\w.-]*(:[\w.%:\[\]+-]+)?)?")
_ADDRESS = re.compile(r"://|\?|:[^/]*@")  # with a scheme, a query or a password
_PLAIN_NAME = re.compile(r"[\w .,+:@*<>\[\]%-]+")
# The text settings that may be shared, besides those with fixed choices and the names of inputs.
_SHARED = (
    *("algo", "device", "dtype", "quantize", "model_impl", "tool_parser", "lr_decay_style"),
    *("lora_target_modules", "lora_modules_to_save"),
)
_INPUT_KEY = re.compile(r"(\w+_)?(ckpt|dataset_path|fn|fn_path)|lora_adapter_path|mix")
_NOT_SHARED = {*SettingsHeader.__annotations__, "save_path", "metrics_log_dir", "port"}


def stored_settings(config: ModelSettings) -> dict[str, Any]:
    """Returns every setting as JSON, with `<hidden>` for each text that may be a secret."""
    has_loader, stored = bool(getattr(config, "dataset_loader_fn", None)), {}
    for key, value in config.model_dump(mode="json").items():
        field = type(config).model_fields[key]

        def as_stored(text: str, key: str = key, field: FieldInfo = field) -> str:
            written = config.as_written(text) or text
            if names_variable(written):
                return written
            safe = _without_secret(key, field, text, has_loader)
            return written if safe == text else safe

        is_default = getattr(config, key) == field.default
        stored[key] = value if is_default else map_texts(as_stored, value)
    return stored


def choice_keys(config_type: type[ModelSettings]) -> list[str]:
    """Returns the settings whose text is one of a few fixed words."""
    fields = config_type.model_fields.items()
    return [key for key, field in fields if _is_choice(field)]


def shared_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a report, a model card or a generated row may say of `stored` settings: numbers,
    switches and choices, and the bare names of the inputs and the rewards."""
    allowed, shared = {*_SHARED, *stored.get("choices", ())}, {}
    # Format version 1 stored whatever text a loader was given.
    is_unchecked = stored.get("format_version") == 1 and stored.get("dataset_loader_fn")
    for key, value in stored.items():
        if key in _NOT_SHARED:
            continue
        if value is None or isinstance(value, int | float) or key in allowed:
            shared[key] = value
        elif key in REWARD_KEYS:
            shared[key] = map_texts(_reward_name, value)
        elif key in _DATASET_KEYS and is_unchecked:
            shared[key] = map_texts(lambda _: HIDDEN, value)
        elif _INPUT_KEY.fullmatch(key):
            shared[key] = map_texts(_input_name, value)
    return shared


def _without_secret(key: str, field: FieldInfo, text: str, has_loader: bool) -> str:
    types = [*_types(field)]
    if key in REWARD_KEYS:
        spec = RewardSpec.parse(text)
        if not spec.argument or _exists(spec.argument) or spec.has_plain_argument:
            return text
        declare_secret(spec.argument)
        return str(replace(spec, argument=HIDDEN))
    if key in _DATASET_KEYS and has_loader:  # a loader takes any text, such as a database's address
        location = text.rpartition("*")[2].strip() if key == "mix" else text
        is_plain = _exists(location) or location.startswith("<")
    elif key in _DATASET_KEYS or MAYBE_PATH in types or Path in types:
        is_plain = _exists(text) or not _ADDRESS.search(text)
    else:
        is_read_here = key in RewardConfig.model_fields or key in _COLUMN_KEYS
        is_plain = is_read_here or NOT_SECRET in types or _is_choice(field)
    if is_plain or not text:
        return text
    declare_secret(text)
    return HIDDEN


def _types(field: FieldInfo) -> Iterator[Any]:
    """Yields the field's type, each alternative of it, and the marks on any of them."""
    yield from (field.annotation, *field.metadata)
    for alternative in get_args(field.annotation):
        yield from (alternative, *get_args(alternative))


def _is_choice(field: FieldInfo) -> bool:
    return any(get_origin(each) is Literal for each in _types(field))


def _exists(text: str) -> bool:
    return os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111 (Path raises)


def _reward_name(term: str) -> str:
    spec = RewardSpec.parse(term)
    where, function = split_target(spec.target)
    return str(RewardSpec(Path(where).name + (f":{function}" if function else ""), spec.weight))


def _input_name(text: str) -> str:
    """Returns a hub id, or a path's last name. A run's checkpoint keeps the run's name."""
    weight, star, location = text.rpartition("*")
    path = Path(location)
    is_checkpoint = re.fullmatch(r"best|final|step_\d+", path.name)
    if (_HUB_ID.fullmatch(location) and not location.startswith(".")) or REFERENCE.fullmatch(text):
        return text
    names = path.parts[-2:] if is_checkpoint else path.parts[-1:]
    is_plain = not _ADDRESS.search(text) and all(map(_PLAIN_NAME.fullmatch, names))
    return weight + star + ("/".join(names) or location) if is_plain else HIDDEN
