"""A `Group` of several ranks, with its collectives on `torch.distributed`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from areno.plugin import ArenoError, Group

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
class ProcessGroup(Group):
    handle: Any = None  # torch's process group

    def join_stretches(self, own: Tensor, count: int, is_partial: bool) -> Tensor:
        return _Join.apply(own, self, is_partial)[:count]

    def sum_(self, tensor: Tensor) -> Tensor:
        with collective():
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        every = [torch.empty_like(tensor) for _ in range(self.size)]
        with collective():
            dist.all_gather(every, tensor.contiguous(), group=self.handle)
        return torch.stack(every)

    def objects(self, own: T) -> list[T]:
        every = [own] * self.size
        with collective():
            dist.all_gather_object(every, own, group=self.handle)
        return every

    def share(self, items: Sequence[T], weight: Callable[[T], int]) -> list[T]:
        """Deals the items out heaviest first, each to the rank with the least load so far."""
        loads, own = [0] * self.size, []
        for item_weight, index in sorted(
            ((weight(item), i) for i, item in enumerate(items)), reverse=True
        ):
            rank = loads.index(min(loads))
            loads[rank] += item_weight
            if rank == self.rank:
                own.append(index)
        return [items[index] for index in sorted(own)]

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        fault = None
        try:
            yield
        except ArenoError as error:
            fault = error
        if first := next(filter(None, self.objects(fault)), None):
            raise fault or first

    def fan_out(self, x: Tensor) -> Tensor:
        return _FanOut.apply(x, self) if x.requires_grad else x

    def fan_in(self, x: Tensor) -> Tensor:
        return _FanIn.apply(x, self)


def handle_of(group: Group) -> Any:
    """Returns torch's process group, which only a group of several ranks has."""
    assert isinstance(group, ProcessGroup)
    return group.handle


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


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, cp: Group, is_partial: bool) -> Tensor:
        ctx.cp, ctx.is_partial = cp, is_partial
        return cp.stack(own).flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        parts = grad.contiguous().chunk(ctx.cp.size)
        if not ctx.is_partial:
            return parts[ctx.cp.rank], None, None
        with collective():
            dist.reduce_scatter(own := torch.empty_like(parts[0]), [*parts], group=ctx.cp.handle)
        return own, None, None
