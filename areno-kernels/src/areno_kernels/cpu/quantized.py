"""Multiplies activations by quantized matrices with the C++ kernel."""

from torch import Tensor

from areno.plugin import QuantizedMatrix
from areno_kernels.cpu.buffers import empty
from areno_kernels.cpu.native import call

_WIDEST_VECTOR = 16


def is_supported(weight: QuantizedMatrix) -> bool:
    """Returns whether the kernel takes `weight`. It gives a vector of a row only one scale."""
    return not weight.block % _WIDEST_VECTOR


def multiply(
    a: Tensor, weight: QuantizedMatrix, ends: Tensor | None, in_pairs: bool, is_projection: bool
) -> Tensor:
    """Returns `a @ weight.T` for a projection, or else `a @ weight`. `ends` divides the rows of
    `a` among experts."""
    height, width = weight.shape[-2:]
    assert a.is_contiguous() and a.shape[1] == (width if is_projection else height)
    out = empty(len(a), height if is_projection else width)
    groups: list[Tensor | int] = [1, 0] if ends is None else [len(weight), ends]
    stored: list[Tensor | int] = [weight.codes, weight.bits, weight.scales, weight.block]
    rounds = weight.dtype.itemsize == 2
    options = rounds, in_pairs, is_projection
    call("quantized_gemm", *groups, len(a), a, height, width, *stored, weight.table, *options, out)
    return out
