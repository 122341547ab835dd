"""Turns settings into the text that is stored.

AReno cannot tell a key from other text. It therefore stores no text that it only passes on to
other code, such as a reward's argument, unless that text names a variable or a file.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from areno.base.secrets import HIDDEN, declare_secret, map_texts, names_variable
from areno.data.layouts import NAMEABLE_KEYS
from areno.rewards.spec import RewardSpec
from areno.settings.groups import MAYBE_PATH, NOT_SECRET, ModelSettings
from areno.settings.run import RewardConfig

REWARD_KEYS = ("reward", "eval_reward")
_DATASET_KEYS = ("dataset_path", "eval_dataset_path", "mix")
_COLUMN_KEYS = {f"{key}_key" for key in NAMEABLE_KEYS}
_ADDRESS = re.compile(r"://|\?|:[^/]*@")  # with a scheme, a query or a password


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
