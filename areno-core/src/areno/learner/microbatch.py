"""Splits an update into micro-batches that fit a budget and repeat no long prefix."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from areno.base.errors import ArenoError
from areno.batch.sequences import TrainSequence
from areno.batch.tokens import image_left, shared_length

# A prefix gets a pass of its own only if that spares this share of a micro-batch's tokens.
_LEAST_SAVING = 1 / 20


@dataclass(frozen=True)
class Trunk:
    """A prefix that is computed once for several micro-batches."""

    tokens: list[int]  # from the start of the sequence, so with those of any trunk above it
    longest_unit: int
    parts: "list[Part]"


# A part is a trunk, or a micro-batch as a list of indices into the units.
Part = Trunk | list[int]


def split(
    units: Sequence[Sequence[list[int]]],
    budget: Callable[[int], int],
    max_units: int | None = None,
    longest_trunk: float = math.inf,
    longest_pass: float = math.inf,
) -> list[Part]:
    """Arranges `units` into micro-batches and trunks. A unit's sequences stay together.

    `budget(length)` is how many tokens a micro-batch may add to a trunk of that length. A unit that
    is larger than that is a micro-batch by itself. Units that share more than `longest_trunk`
    tokens get no trunk, and fill micro-batches of `longest_pass`.
    """
    splitter = _Splitter(units, budget, max_units or len(units), longest_trunk, longest_pass)
    return splitter.parts(range(len(units)), 0)


class _Splitter:
    """The splitter sorts the units, so that those with a common prefix form a range."""

    def __init__(
        self,
        units: Sequence[Sequence[list[int]]],
        budget: Callable[[int], int],
        max_units: int,
        longest_trunk: float,
        longest_pass: float,
    ) -> None:
        self._longest_trunk, self._longest_pass = longest_trunk, longest_pass
        self._budget, self._max_units = budget, max_units
        self._order = sorted(range(len(units)), key=lambda index: min(units[index]))
        self._units = ranked = [sorted(units[index]) for index in self._order]
        self._sizes = [sum(map(len, u)) - sum(map(shared_length, u, u[1:])) for u in ranked]
        # Each entry is the length of the prefix that a unit shares with the unit before it.
        self._shared = [0, *(shared_length(a[0], b[0]) for a, b in pairwise(ranked))]

    def parts(self, span: range, start: int) -> list[Part]:
        """Arranges the units of `span`, whose first `start` tokens a trunk has computed."""
        parts: list[Part] = []
        open_batch = range(0)
        for branch in self._branches(span, start):
            if isinstance(branch, Trunk):
                parts.append(branch)
                open_batch = range(0)
                continue
            if open_batch and self._fits(joined := range(open_batch.start, branch.stop), start):
                parts.pop()
                branch = joined
            parts.append([self._order[index] for index in branch])
            open_batch = branch
        return parts

    def _branches(self, span: range, start: int) -> Iterator[Trunk | range]:
        """Cuts `span` where its units part, until each branch fits or is worth a trunk."""
        pending = [span] if span else []
        while pending:
            span = pending.pop()
            if len(span) == 1 or self._fits(span, start):
                yield span
            elif trunk := self._trunk(span, start):
                yield trunk
            else:
                least = min(self._shared[index] for index in span[1:])
                cuts = [index for index in span[1:] if self._shared[index] == least]
                edges = pairwise([span.start, *cuts, span.stop])
                pending += reversed([range(*pair) for pair in edges])

    def _trunk(self, span: range, start: int) -> Trunk | None:
        first, last = self._units[span[0]][0], max(self._units[index][-1] for index in span)
        # Every sequence keeps a token of its own, and no image is cut in two.
        shortest = min(len(sequence) for index in span for sequence in self._units[index])
        end = min(shared_length(first, last), shortest - 1)
        while end > start and image_left(first[end - 1]):
            end -= 1
        budget = self._budget(start)
        repeats = max((self._size(span) - end) // budget, len(span) // self._max_units - 1, 1)
        if end > self._longest_trunk or (end - start) * repeats <= _LEAST_SAVING * budget:
            return None
        longest = self._order[max(span, key=self._sizes.__getitem__)]
        return Trunk(first[:end], longest, self.parts(span, end))

    def _size(self, span: range) -> int:
        own = sum(self._sizes[span.start : span.stop])
        return own - sum(self._shared[span.start + 1 : span.stop])

    def _fits(self, span: range, start: int) -> bool:
        size, shared = self._size(span), min(self._shared[span.start + 1 : span.stop], default=0)
        is_one_pass = shared > self._longest_trunk and size <= self._longest_pass
        return len(span) <= self._max_units and (is_one_pass or size - start <= self._budget(start))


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
