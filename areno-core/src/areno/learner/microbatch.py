"""This module splits an update into micro-batches that fit a budget and repeat few tokens."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from areno.base.errors import ArenoError
from areno.batch.sequences import TrainSequence
from areno.batch.tokens import shared_length


def split(
    units: Sequence[Sequence[list[int]]], max_tokens: int, max_units: int | None = None
) -> Iterator[list[int]]:
    """Yields each micro-batch as indices into `units`. A unit's sequences stay together.
    A unit that is larger than the budget is a micro-batch by itself."""
    order = sorted(range(len(units)), key=lambda index: min(units[index]))
    ranked = [sorted(units[index]) for index in order]
    sizes = [sum(map(len, unit)) - sum(map(shared_length, unit, unit[1:])) for unit in ranked]
    # Each entry is the length of the prefix that a unit shares with the unit before it.
    shared = [0, *(shared_length(a[0], b[0]) for a, b in pairwise(ranked)), 0]
    max_units = max_units or len(order)

    start = 0
    while start < len(order):
        end, size, cuts = start + 1, sizes[start], []
        while end < len(order) and end - start < max_units:
            if 2 * size >= max_tokens:
                cuts.append(end)
            size += sizes[end] - shared[end]
            if size > max_tokens:
                break
            end += 1
        # A cut repeats the prefix shared across it. Of the cuts that leave the micro-batch at
        # least half full, take the cheapest, and the latest among equals.
        end = min([end, *reversed(cuts)], key=shared.__getitem__)
        yield order[start:end]
        start = end


def split_updates(
    rows: Sequence[TrainSequence], mini_bs: int | None, steps: int | None
) -> list[Sequence[TrainSequence]]:
    """Returns the rows of each update: all of them, or `steps` micro-batches of `mini_bs`."""
    if not rows or not all(isinstance(row, TrainSequence) for row in rows):
        raise ArenoError("batch_data must be a non-empty list of TrainSequence.")
    if any(size is not None and size < 1 for size in (mini_bs, steps)):
        raise ArenoError("mini_bs and gradient_accumulation_steps must be at least 1.")
    if steps and not mini_bs:
        raise ArenoError("gradient_accumulation_steps counts micro-batches of mini_bs: set it.")
    size = mini_bs * steps if mini_bs and steps else len(rows)
    return [rows[first : first + size] for first in range(0, len(rows), size)]
