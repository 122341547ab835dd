"""Libraries that may be missing, and the one line that says when an op does without."""

import logging
from functools import cache
from pkgutil import resolve_name
from typing import Any

ABSENT = "it is not installed"


@cache
def find(target: str) -> Any:
    """`"module:name"`, or else a text that says why not."""
    package = target.partition(":")[0].partition(".")[0]
    try:
        return resolve_name(target)
    except Exception as error:  # a build for another torch fails in many ways
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == package
        return ABSENT if is_absent else f"it did not load ({error})"


@cache
def fall_back(op: str, library: str, reason: str, stand_in: str) -> None:
    logging.getLogger("areno").warning("%s runs on %s, not %s: %s.", op, stand_in, library, reason)
