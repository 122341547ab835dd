"""The error that users can act on, and the wording that such errors share."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class ArenoError(ValueError):
    """Bad input or a missing piece. The message says what to do; the CLI prints it alone."""


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence naming the closest of `known`, with a leading space; empty if none is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f" Did you mean '{by_lower_case[close[0]]}'?" if close else ""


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
