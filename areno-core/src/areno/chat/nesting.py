"""The limit on nesting in rows, tool calls and settings, which templates walk recursively."""

from collections.abc import Iterator
from typing import Any, TypeVar

from areno.base.errors import ArenoError

T = TypeVar("T")

MAX_DEPTH = 64


def too_deep(what: str) -> ArenoError:
    return ArenoError(f"{what} is nested more than {MAX_DEPTH} deep. Flatten it.")


def levels(value: Any, what: str) -> Iterator[list[Any]]:
    """Yields the values at each depth inside `value`, and raises past the limit."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for each in level:
            if isinstance(each, (dict, list, tuple)):
                inner += each.values() if isinstance(each, dict) else each
        if not (level := inner):
            return
        yield level
    raise too_deep(what)


def shallow(value: T, what: str) -> T:
    """Returns `value`, or raises if it is nested too deep."""
    for _ in levels(value, what):
        pass
    return value
