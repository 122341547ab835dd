"""Ranks that work together. A group of one does nothing, so one worker runs the same code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from areno.base.errors import ArenoError

T = TypeVar("T")


class CollectiveError(RuntimeError):
    """A collective failed. That is how another rank's failure shows on this one."""


@contextmanager
def collective() -> Iterator[None]:
    """Gives a type to the failure of a collective, for which Gloo raises a bare `RuntimeError`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CollectiveError(str(error)) from error


@dataclass(frozen=True)
class Cut:
    """One rank's stretch of a dimension."""

    dim: int
    start: int
    size: int
    whole: int
    # The ranks that hold this same stretch. Each sees only a part of its gradient.
    copies: int = 1

    def of(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.dim, self.start, self.size)

    def whole_shape(self, part: Tensor) -> list[int]:
        return [self.whole if dim == self.dim else size for dim, size in enumerate(part.shape)]


@dataclass(frozen=True)
class Group:
    size: int = 1
    rank: int = 0
    handle: Any = None

    def cut(self, whole: int, unit: int = 1, dim: int = 0) -> Cut:
        """In whole units, such as heads. With fewer units than ranks, neighbours hold the same."""
        units = whole // unit
        first, end = units * self.rank // self.size, units * (self.rank + 1) // self.size
        return Cut(dim, first * unit, max(1, end - first) * unit, whole, max(1, self.size // units))

    def everywhere(self, size: int) -> Cut:
        return Cut(0, 0, size, size, self.size)

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            with collective():
                dist.all_reduce(tensor, group=self.handle)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """[...] -> [ranks, ...]."""
        every = [torch.empty_like(tensor) for _ in range(self.size)]
        with collective():
            dist.all_gather(every, tensor.contiguous(), group=self.handle)
        return torch.stack(every)

    def added(self, part: Tensor, cut: Cut) -> Tensor:
        """The whole tensor, with each rank's part added into its place."""
        whole = part.new_zeros(cut.whole_shape(part))
        cut.of(whole).copy_(part)
        return self.sum_(whole)

    def joined(self, part: Tensor, cut: Cut | None) -> Tensor:
        if cut is None:
            return part
        return self.added(torch.zeros_like(part) if self.rank % cut.copies else part, cut)

    def objects(self, own: T) -> list[T]:
        """Every rank's."""
        every = [own] * self.size
        if self.size > 1:
            with collective():
                dist.all_gather_object(every, own, group=self.handle)
        return every

    def share(self, items: Sequence[T], weight: Callable[[T], int]) -> list[T]:
        """This rank's items: the heaviest go first, each to the rank that has least."""
        loads, own = [0] * self.size, []
        for item_weight, index in sorted(
            ((weight(item), i) for i, item in enumerate(items)), reverse=True
        ):
            rank = loads.index(min(loads))
            loads[rank] += item_weight
            own += [index] * (rank == self.rank)
        return [items[index] for index in sorted(own)]

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """An `ArenoError` on any rank is raised on all, so that none is left waiting."""
        fault = None
        try:
            yield
        except ArenoError as error:
            fault = error
        if first := next(filter(None, self.objects(fault)), None):
            raise fault or first

    def fan_out(self, x: Tensor) -> Tensor:
        """For an input that every rank has: the same going forward, and summed going back."""
        return _FanOut.apply(x, self) if self.size > 1 and x.requires_grad else x

    def fan_in(self, x: Tensor) -> Tensor:
        """For partial results: summed going forward, and the same going back."""
        return _FanIn.apply(x, self) if self.size > 1 else x


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.sum_(grad.clone(memory_format=torch.contiguous_format)), None


class _FanIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        return group.sum_(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


ALONE = Group()
