"""Imports optional libraries, and warns once when an op has to do without one."""

import logging
from functools import cache
from pkgutil import resolve_name
from typing import Any

ABSENT = "it is not installed"


@cache
def find(target: str) -> Any:
    """Returns the object that `target` ("module:name") names, or a string saying why it cannot."""
    package = target.partition(":")[0].partition(".")[0]
    try:
        return resolve_name(target)
    except Exception as error:  # a build for another torch fails in many ways
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == package
        return ABSENT if is_absent else f"it did not load ({error})"


@cache
def fall_back(op: str, library: str, reason: str, stand_in: str) -> None:
    """Warns, once for each reason, that `op` runs on `stand_in` rather than on `library`."""
    logging.getLogger("areno").warning("%s runs on %s, not %s: %s.", op, stand_in, library, reason)
