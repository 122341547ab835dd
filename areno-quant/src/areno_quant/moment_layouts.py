"""The names of 8-bit moments in a checkpoint. Their blocks run over one rank's rows."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from areno.internal import updated_rows
from areno.plugin import Group

_NAME = re.compile(r"(.*)\.8-bit means of rank (\d+) of (\d+) at width (\d+)( under FSDP)?")


@dataclass(frozen=True)
class ByteLayout:
    """Names the rank whose blocks of one parameter's moments these are."""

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

    @classmethod
    def of(cls, learner: Any, parameter: Tensor) -> Self:
        group, zero = learner.mesh.process_group, learner.optimizer.zero
        return cls(group.rank, group.size, learner.mesh.tp.size, zero.is_sharded(parameter))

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
