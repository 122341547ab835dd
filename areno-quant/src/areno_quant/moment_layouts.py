"""Reads 8-bit moments that another parallel layout saved.

Their blocks run over one rank's rows, so each saved rank's are decoded, cut to this rank's rows and
encoded again. That rounds them once more.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from areno.distributed.group import Group
from areno.hardware.device import HOST
from areno.learner.moments import ByteMoments
from areno.learner.pieces import overlap
from areno.learner.zero import updated_rows
from areno.nn.sharding import ParameterShard

_NAME = re.compile(r"(.*)\.8-bit means of rank (\d+) of (\d+) at width (\d+)( under FSDP)?")


@dataclass(frozen=True)
class ByteLayout:
    """A `ByteLayout` names the rank whose blocks of one parameter's moments these are."""

    rank: int
    ranks: int
    width: int  # of tensor parallelism
    is_sharded: bool

    @classmethod
    def all_in(cls, keys: Iterable[str]) -> dict[str, list[Self]]:
        """Returns the saved layouts of each parameter, by its name."""
        found: dict[str, list[Self]] = {}
        for match in filter(None, map(_NAME.fullmatch, keys)):
            name, rank, ranks, width, sharded = match.groups()
            found.setdefault(name, []).append(cls(int(rank), int(ranks), int(width), bool(sharded)))
        return found

    @property
    def tp(self) -> Group:
        return Group(self.width, self.rank % self.width)

    def key(self, name: str, kind: str) -> str:
        where = f"rank {self.rank} of {self.ranks} at width {self.width}"
        return f"{name}.8-bit {kind} of {where}{' under FSDP' if self.is_sharded else ''}"

    def blank(self, parameter: Tensor, device: str = "cpu") -> tuple[Tensor, int]:
        """Returns zeros for both moments of that rank's rows, and the index of its first row."""
        copies = Group(self.ranks // self.width, self.rank // self.width)
        rows = updated_rows(parameter.shape, copies, self.is_sharded)
        shape = 2, rows.stop - rows.start, *parameter.shape[1:]
        return torch.zeros(shape, device=device), rows.start


def convert(
    moments: ByteMoments,
    own: tuple[ByteLayout, Sequence[ParameterShard]],
    saved: Mapping[ByteLayout, Sequence[ParameterShard]],
    read: Callable[[ByteLayout, dict[str, Tensor]], None],
) -> None:
    """Fills `moments`. Each layout comes with the parameter's fused parts, as its rank has them."""
    layout, parts = own
    values, first = layout.blank(parts[0].parameter)
    for other, its_parts in saved.items():
        shapes, its_first = other.blank(its_parts[0].parameter, "meta")
        overlaps = []
        for part, its_part in zip(parts, its_parts, strict=True):
            boxes = part.within(values[0], first), its_part.within(shapes[0], its_first)
            if common := overlap(*((box.shape, offsets) for box, offsets in boxes)):
                overlaps.append((part, its_part, common))
        if overlaps:
            stored = ByteMoments(shapes[0].numel(), HOST, HOST)
            read(other, stored.tensors())
            for mine, theirs in zip(values, stored.decoded().view(shapes.shape), strict=True):
                for part, its_part, (here, there) in overlaps:
                    part.within(mine, first)[0][here] = its_part.within(theirs, its_first)[0][there]
    moments.encode(values.flatten(1))
