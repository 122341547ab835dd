"""Chooses between an op's reference and the kernel installed for its input."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from areno.base.plugins.registry import installed

P = ParamSpec("P")
R = TypeVar("R")


class Graphs(Protocol):
    """Records decode steps, which may share their working memory."""

    def capture(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor] | None]:
        """Runs `step` once. Gives its result, and if it can, a way to run it again."""


@dataclass(frozen=True)
class Kernels:
    """Faster ops for one type of device, by op name, with the signatures of `areno.ops`."""

    ops: Mapping[str, Callable[..., Any]]
    dtypes: frozenset[torch.dtype]
    summary: str  # for `areno check`: what runs, or why nothing does
    graphs: Callable[[], Graphs] | None = None
    widens_bf16: bool = False  # its products take bf16 weights with fp32 activations


@cache
def kernels_for(device_type: str) -> Kernels:
    registry = installed()
    if device_type not in registry.names("kernels"):
        return Kernels({}, frozenset(), registry.explain_missing("kernels", device_type))
    kernels: Kernels = registry.load("kernels", device_type)
    return kernels


class Op(Generic[P, R]):
    """Runs the kernel for its first argument's device and dtype, or else the reference."""

    def __init__(self, reference: Callable[Concatenate[Tensor, P], R]) -> None:
        self.reference = reference
        self.name: str = reference.__name__
        self.__doc__ = reference.__doc__

    def __call__(self, first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return (self.kernel_for(first) or self.reference)(first, *args, **kwargs)

    def kernel_for(self, first: Tensor) -> Callable[..., R] | None:
        kernels = kernels_for(first.device.type)
        return kernels.ops.get(self.name) if first.dtype in kernels.dtypes else None


class Fused(Op[P, R]):
    """An op whose reference is made of other ops, so a device needs no kernel for it."""


def graphs_for(device: torch.device, dtype: torch.dtype) -> Graphs | None:
    kernels = kernels_for(device.type)
    return kernels.graphs() if kernels.graphs and dtype in kernels.dtypes else None
