"""Chooses between an op's reference and the kernel installed for its input."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from areno.plugins.registry import installed

P = ParamSpec("P")
R = TypeVar("R")


class Graphs(Protocol):
    """A `Graphs` records decode steps, as CUDA graphs do. Recordings may share working memory."""

    def capture(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor] | None]:
        """Runs `step` once, and returns its result and a function that replays it. The function is
        None if the step cannot be replayed."""


@dataclass(frozen=True)
class Kernels:
    """A `Kernels` maps op names to one device type's fast versions of the ops in `areno.ops`."""

    ops: Mapping[str, Callable[..., Any]]
    dtypes: frozenset[torch.dtype]
    summary: str  # for `areno check`: what runs, or why nothing does
    graphs: Callable[[], Graphs] | None = None
    widens_bf16: bool = False  # True if its matrix products take bf16 weights with fp32 activations
    multiplies_bf16: bool = False  # True if the processor's bf16 dot products speed them up
    is_batch_invariant: bool = False  # True if a row's result has the same bits in any batch
    # For `areno check`: runs a kernel, and raises `ArenoError` if it cannot.
    try_launch: Callable[[torch.device], None] | None = None


@cache
def kernels_for(device_type: str) -> Kernels:
    registry = installed()
    if device_type not in registry.names("kernels"):
        return Kernels({}, frozenset(), registry.explain_missing("kernels", device_type))
    kernels: Kernels = registry.load("kernels", device_type)
    return kernels


class Op(Generic[P, R]):
    """An `Op` runs the kernel for its first argument's device and dtype, or else its reference."""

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
    """A `Fused` op has a reference made of other ops, so a device needs no kernel for it."""


class Lookup(Op[P, R]):
    """A `Lookup` op takes a matrix or a store first, which may be narrower than the activations."""

    def kernel_for(self, first: Tensor) -> Callable[..., R] | None:
        kernels = kernels_for(first.device.type)
        is_narrow = kernels.widens_bf16 and first.dtype == torch.bfloat16
        return kernels.ops.get(self.name) if is_narrow else super().kernel_for(first)


def graphs_for(device: torch.device, dtype: torch.dtype) -> Graphs | None:
    kernels = kernels_for(device.type)
    return kernels.graphs() if kernels.graphs and dtype in kernels.dtypes else None
