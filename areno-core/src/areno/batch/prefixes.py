"""Comparing the starts of sequences."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the longest common prefix."""
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))
