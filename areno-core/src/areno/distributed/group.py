"""This module wraps collectives. A group of one skips them, so one rank runs the same code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from areno.base.errors import ArenoError

T = TypeVar("T")

_under_way: set[object] = set()  # one token for each thread's open `collective` block


class CollectiveError(RuntimeError):
    """A collective failed. That is how another rank's failure shows on this one."""


@contextmanager
def collective() -> Iterator[None]:
    """Gives a type to the failure of a collective, for which Gloo raises a bare `RuntimeError`."""
    _under_way.add(token := object())
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CollectiveError(str(error)) from error
    finally:
        _under_way.remove(token)


def is_in_collective() -> bool:
    """Returns whether any thread of this process is in a collective now."""
    return bool(_under_way)


@dataclass(frozen=True)
class Cut:
    """A `Cut` is one rank's slice of a tensor along the dimension `dim`."""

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
    """A `Group` is a process group, as one of its ranks sees it."""

    size: int = 1
    rank: int = 0
    handle: Any = None

    def cut(self, whole: int, unit: int = 1, dim: int = 0) -> Cut:
        """Returns this rank's slice of a dimension of size `whole`, in multiples of `unit`, such as
        a head. With fewer units than ranks, neighbouring ranks hold the same slice."""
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
        """All-gathers `tensor` [...] into one tensor [ranks, ...]."""
        every = [torch.empty_like(tensor) for _ in range(self.size)]
        with collective():
            dist.all_gather(every, tensor.contiguous(), group=self.handle)
        return torch.stack(every)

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
        every = [own] * self.size
        if self.size > 1:
            with collective():
                dist.all_gather_object(every, own, group=self.handle)
        return every

    def share(self, items: Sequence[T], weight: Callable[[T], int]) -> list[T]:
        """Returns this rank's share of `items`. The items are dealt out heaviest first, each to the
        rank with the least load so far."""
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
        """Raises any one rank's `ArenoError` on every rank, so that no rank is left waiting."""
        fault = None
        try:
            yield
        except ArenoError as error:
            fault = error
        if first := next(filter(None, self.objects(fault)), None):
            raise fault or first

    def fan_out(self, x: Tensor) -> Tensor:
        """Passes on `x`, which every rank has, and all-reduces its gradient going backward."""
        return _FanOut.apply(x, self) if self.size > 1 and x.requires_grad else x

    def fan_in(self, x: Tensor) -> Tensor:
        """All-reduces the partial results `x`, and passes the gradient back unchanged."""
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
