"""Process groups, as layers see them, and a rank's slice of a tensor."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from areno.base.config import ParallelConfig

T = TypeVar("T")


@dataclass(frozen=True)
class Cut:
    """One rank's slice of a tensor along the dimension `dim`."""

    dim: int
    start: int
    size: int
    whole: int
    # This many ranks hold the same slice. Each of them sees only a part of the slice's gradient.
    copies: int = 1

    def of(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.dim, self.start, self.size)

    def whole_shape(self, part: Tensor) -> list[int]:
        return [self.whole if dim == self.dim else size for dim, size in enumerate(part.shape)]


@dataclass(frozen=True)
class Group:
    """A process group, as one of its ranks sees it.

    The collectives here are those of a single rank, and areno-distributed overrides them. A larger
    group of this class serves only to work out shapes.
    """

    size: int = 1
    rank: int = 0

    def cut(self, whole: int, unit: int = 1, dim: int = 0) -> Cut:
        """Returns this rank's slice of a dimension of size `whole`, in multiples of `unit`, such as
        a head. With fewer units than ranks, neighbouring ranks hold the same slice."""
        units = whole // unit
        first, end = units * self.rank // self.size, units * (self.rank + 1) // self.size
        return Cut(dim, first * unit, max(1, end - first) * unit, whole, max(1, self.size // units))

    def everywhere(self, size: int) -> Cut:
        return Cut(0, 0, size, size, self.size)

    def chunk(self, count: int) -> slice:
        """Returns this rank's part of `count` rows, divided as `torch.chunk` and FSDP do."""
        each = -(-count // self.size)
        return slice(min(count, each * self.rank), min(count, each * (self.rank + 1)))

    def stretch(self, count: int) -> Tensor:
        """Returns this rank's indices into `count` tokens. The last token repeats as padding."""
        each = -(-count // self.size)
        return torch.arange(each * self.rank, each * (self.rank + 1)).clamp(max=count - 1)

    def join_stretches(self, own: Tensor, count: int, is_partial: bool) -> Tensor:
        """All-gathers the ranks' stretches into [count, ...]. Set `is_partial` if each rank goes
        on to compute only a part of the gradient, so that the parts are summed."""
        return own

    def sum_(self, tensor: Tensor) -> Tensor:
        """All-reduces `tensor` in place."""
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """All-gathers `tensor` [...] into one tensor [ranks, ...]."""
        return tensor[None]

    def added(self, part: Tensor, cut: Cut) -> Tensor:
        """Returns the whole tensor, with each rank's `part` added in at that rank's `cut`."""
        whole = part.new_zeros(cut.whole_shape(part))
        cut.of(whole).copy_(part)
        return self.sum_(whole)

    def joined(self, part: Tensor, cut: Cut | None) -> Tensor:
        if cut is None:
            return part
        return self.added(torch.zeros_like(part) if self.rank % cut.copies else part, cut)

    def objects(self, own: T) -> list[T]:
        """All-gathers the Python object `own`, and returns every rank's in rank order."""
        return [own]

    def share(self, items: Sequence[T], weight: Callable[[T], int]) -> list[T]:
        """Returns this rank's share of `items`, balanced by `weight` and in their order."""
        return list(items)

    def sync_errors(self) -> AbstractContextManager[None]:
        """Raises any one rank's `ArenoError` on every rank, so that no rank is left waiting."""
        return nullcontext()

    def fan_out(self, x: Tensor) -> Tensor:
        """Passes on `x`, which every rank has, and all-reduces its gradient going backward."""
        return x

    def fan_in(self, x: Tensor) -> Tensor:
        """All-reduces the partial results `x`, and passes the gradient back unchanged."""
        return x


ALONE = Group()


@dataclass(frozen=True)
class Mesh:
    tp: Group = ALONE  # the ranks that hold one copy of the model between them
    cp: Group = ALONE  # the ranks that divide a forest's tokens in training
    dp: Group = ALONE  # the ranks that divide an update's rows
    copies: Group = ALONE  # the ranks that have the same tensor-parallel shard: dp times cp
    process_group: Group = ALONE  # all the ranks that sample, or train, as this one does
    trains: bool = True
    # With separate rollout ranks, this has the samplers of this shard, then a rank that trains it.
    relay: Group = ALONE
    fsdp: DeviceMesh | None = None  # the axis of `copies`, if the weights are sharded along it

    @classmethod
    def planned(cls, parallel: ParallelConfig) -> "Mesh":
        """Returns a mesh with sizes only, to work out a rank's shapes before the ranks start."""
        sizes = parallel.tp_size, parallel.cp_size, parallel.replicas, parallel.copies
        return cls(*map(Group, sizes))  # type: ignore[arg-type]

    @property
    def trains_in_lockstep(self) -> bool:
        """Returns whether other ranks wait for this one in the middle of a micro-batch."""
        return self.tp.size > 1 or self.cp.size > 1 or self.fsdp is not None
