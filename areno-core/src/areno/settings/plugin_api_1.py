"""In plugin API 1, every algorithm had settings for four more columns. Its plugins keep them."""

import sys
from functools import cache
from itertools import accumulate
from typing import Any

from pydantic import BaseModel, Field

_COLUMNS = {
    "response_key": "The column with the response to imitate.",
    "chosen_key": "The column with the preferred response.",
    "rejected_key": "The column with the other response.",
    "text_key": "The column with plain text to imitate.",
}


def is_of_first_api(kind: type) -> bool:
    """Returns whether neither the class's module nor a package above it states a later API."""
    modules = map(sys.modules.get, accumulate(kind.__module__.split("."), "{}.{}".format))
    return all(getattr(module, "ARENO_API_VERSION", 1) == 1 for module in modules)


def add_column_settings(config_type: type[BaseModel]) -> None:
    """Adds the fields to a class that is being defined, so that its validators can name them."""
    inherited = {key for base in config_type.__bases__ for key in getattr(base, "model_fields", ())}
    for key, text in _COLUMNS.items():
        if key not in inherited and key not in config_type.__annotations__:
            config_type.__annotations__[key] = str | None
            setattr(config_type, key, Field(None, description=text))


@cache
def with_column_settings(config_type: type[BaseModel]) -> type:
    """Returns the config, or a subclass of it if it lacks the fields, as core's own configs do."""
    if config_type.model_fields.keys() >= _COLUMNS.keys():
        return config_type

    def reduce(config: BaseModel) -> tuple[Any, ...]:
        """Pickles a config by its base class, because another process has no such subclass yet."""
        return _empty_config, (config_type,), config.__getstate__()

    members = {"__module__": __name__, "__reduce__": reduce}
    return type(config_type.__name__, (config_type,), members)


def _empty_config(config_type: type[BaseModel]) -> object:
    return object.__new__(with_column_settings(config_type))
