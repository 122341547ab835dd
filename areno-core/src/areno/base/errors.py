"""The error that users can act on, and the wording that such errors share."""

import difflib
from collections.abc import Iterable


class ArenoError(ValueError):
    """Bad input or a missing piece. The message says what to do; the CLI prints it alone."""


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence naming the closest of `known`, with a leading space; empty if none is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f" Did you mean '{by_lower_case[close[0]]}'?" if close else ""
