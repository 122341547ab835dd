"""What the attention kernels look up: a `Visibility`, worked out once for all layers."""

from collections.abc import Callable
from functools import cached_property

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from areno.internal import Visibility, upload

Ints = NDArray[numpy.int64]


def _ranges(firsts: Ints, counts: Ints) -> Ints:
    """Each range(first, first + count), one after another."""
    return numpy.arange(counts.sum()) + numpy.repeat(firsts - (counts.cumsum() - counts), counts)


class Tables:
    """A token's depth is its place among the keys that its segment sees."""

    def __init__(self, visibility: Visibility, device: torch.device) -> None:
        self._device, self._runs = device, visibility.runs.numpy()
        self.token_offsets: Ints = visibility.token_offsets.numpy()
        ends = numpy.concatenate([[0], self._runs[:, 1].cumsum()])
        self.key_offsets: Ints = ends[visibility.run_offsets.numpy()]
        self.lengths, self.keys = numpy.diff(self.token_offsets), numpy.diff(self.key_offsets)
        self._kept: dict[object, Tensor] = {}

    @classmethod
    def of(cls, visibility: Visibility, device: torch.device) -> "Tables":
        if cls not in visibility.memo:
            visibility.memo[cls] = cls(visibility, device)
        return visibility.memo[cls]

    @cached_property
    def slots(self) -> Tensor:
        """Of every segment's keys, by depth."""
        return self._upload(_ranges(*self._runs.T))

    @cached_property
    def depths(self) -> Tensor:
        return self._upload(_ranges(self.keys - self.lengths, self.lengths))

    @cached_property
    def offsets(self) -> tuple[Tensor, Tensor]:
        return self._upload(self.token_offsets), self._upload(self.key_offsets)

    def query_blocks(self, group: int, size: int) -> Tensor:
        """[blocks, 5]: its segment's first token, tokens, first key and keys, and its first row.

        A row is one of a token's `group` heads that share a key/value head.
        """
        columns = self.token_offsets[:-1], self.lengths, self.key_offsets[:-1], self.keys
        return self._blocks(("queries", group, size), self.lengths * group, size, lambda: columns)

    def key_blocks(self, size: int) -> Tensor:
        """[blocks, 4]: its segment's first token, tokens and reach, and its own offset in it."""

        def columns() -> tuple[Ints, ...]:
            return self.token_offsets[:-1], self.lengths, self._reach()

        return self._blocks(("keys", size), self.lengths, size, columns)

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
        """The end of the tokens that see each segment.

        A forest lies depth first, so those follow it, up to a segment that starts no deeper.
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
