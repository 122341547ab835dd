"""Libraries that only some runs need."""

import importlib
from typing import Any

from areno.base.errors import ArenoError


class MissingExtra(ArenoError):
    """No fault of the install, until a run needs the library."""


def import_extra(name: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            raise MissingExtra(f"{needed_by} needs `pip install {name}`.") from error
        raise ArenoError(
            f"{needed_by} needs {name}, which fails to import ({error}). Reinstall it."
        ) from error
