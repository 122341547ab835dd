"""Comparing the starts of sequences."""

from collections.abc import Sequence


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the longest common prefix."""
    for index, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return index
    return min(len(a), len(b))
