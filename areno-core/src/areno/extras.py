"""Libraries that only some runs need."""

import importlib
from typing import Any

from areno.errors import ArenoError


def import_extra(name: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ArenoError(f"{needed_by} needs `pip install {name}`.") from error
