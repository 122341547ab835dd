"""Errors that users can act on, and helpers for their messages."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class ArenoError(ValueError):
    """Bad input or a missing dependency. The CLI prints the message, which says what to do next."""


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns " Did you mean ...?" with the closest of `known` to `name`, or "" if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f" Did you mean '{by_lower_case[close[0]]}'?" if close else ""


class Diverged(ArenoError):
    """The model's weights, outputs or gradients are not usable, as with NaN."""


class MissingExtra(ArenoError):
    """An optional library is not installed, which is a problem only for a run that needs it."""


def import_extra(name: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            raise MissingExtra(f"{needed_by} needs `pip install {name}`.") from error
        raise ArenoError(
            f"{needed_by} needs {name}, which fails to import ({error}). Reinstall it."
        ) from error
