"""Turns a `Visibility` into the attention kernels' tables, once for all layers."""

from collections.abc import Callable
from functools import cached_property

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from areno.internal import Visibility, upload

Ints = NDArray[numpy.int64]


def _ranges(firsts: Ints, counts: Ints) -> Ints:
    """Returns the concatenation of range(first, first + count) over `firsts` and `counts`."""
    return numpy.arange(counts.sum()) + numpy.repeat(firsts - (counts.cumsum() - counts), counts)


class Tables:
    """A `Tables` holds the index tensors that the attention kernels read for one forest.

    A token's depth is its index among the keys that its segment sees.
    """

    def __init__(self, visibility: Visibility, device: torch.device) -> None:
        self._device, self._runs = device, visibility.runs.numpy()
        self.token_offsets: Ints = visibility.token_offsets.numpy()
        ends = numpy.concatenate([[0], self._runs[:, 1].cumsum()])
        self.key_offsets: Ints = ends[visibility.run_offsets.numpy()]
        self.lengths, self.keys = numpy.diff(self.token_offsets), numpy.diff(self.key_offsets)
        # In training, every segment may continue one prefix of this many tokens.
        self.past = int(self.keys[0] - self.lengths[0])
        self._kept: dict[object, Tensor] = {}

    @classmethod
    def of(cls, visibility: Visibility, device: torch.device) -> "Tables":
        if cls not in visibility.memo:
            visibility.memo[cls] = cls(visibility, device)
        return visibility.memo[cls]

    @cached_property
    def slots(self) -> Tensor:
        """Returns the slots of the keys that each segment sees, by segment and then by depth."""
        return self._upload(_ranges(*self._runs.T))

    @cached_property
    def depths(self) -> Tensor:
        return self._upload(_ranges(self.keys - self.lengths, self.lengths))

    @cached_property
    def offsets(self) -> tuple[Tensor, Tensor]:
        return self._upload(self.token_offsets), self._upload(self.key_offsets)

    def query_blocks(self, group: int, size: int) -> Tensor:
        """Returns a table [blocks, 5] that describes each block of `size` query rows.

        The columns are the segment's first token, token count, first key and key count, and the
        block's first row in the segment. A row is one of a token's `group` heads that share a
        key/value head.
        """
        columns = self.token_offsets[:-1], self.lengths, self.key_offsets[:-1], self.keys
        return self._blocks(("queries", group, size), self.lengths * group, size, lambda: columns)

    def key_blocks(self, size: int) -> Tensor:
        """Returns a table [blocks, 4] that describes each block of `size` keys.

        The columns are the segment's first token, token count and reach (see `_reach`), and the
        block's offset in the segment. A prefix is one more segment, which ends at token 0.
        """
        counts = numpy.append(self.lengths, self.past)

        def columns() -> tuple[Ints, ...]:
            firsts = numpy.append(self.token_offsets[:-1], -self.past)
            return firsts, counts, numpy.append(self._reach(), self.token_offsets[-1])

        return self._blocks(("keys", size), counts, size, columns)

    def _blocks(
        self, key: object, counts: Ints, size: int, columns: Callable[[], tuple[Ints, ...]]
    ) -> Tensor:
        if key not in self._kept:
            each = -(-counts // size)
            firsts = _ranges(numpy.zeros_like(each), each) * size
            rows = [*(numpy.repeat(column, each) for column in columns()), firsts]
            self._kept[key] = self._upload(numpy.stack(rows, axis=1))
        return self._kept[key]

    def _reach(self) -> Ints:
        """Returns, for each segment, the end of the range of tokens that see it.

        A forest is stored depth first, so a segment's descendants follow it, up to the next segment
        that starts no deeper.
        """
        starts, reach = self.keys - self.lengths, numpy.full_like(self.keys, self.token_offsets[-1])
        unfinished: list[int] = []
        for segment, depth in enumerate(starts):
            while unfinished and starts[unfinished[-1]] >= depth:
                reach[unfinished.pop()] = self.token_offsets[segment]
            unfinished.append(segment)
        return reach

    def _upload(self, values: Ints) -> Tensor:
        return upload(values.astype(numpy.int32), self._device)
