"""Encodes integer matrices and multiplies by them, with the C++ kernels."""

import torch
from torch import Tensor

from areno.internal import IntegerMatrix
from areno_kernels.cpu.buffers import empty
from areno_kernels.cpu.native import call


def multiply(
    a: Tensor,
    weight: IntegerMatrix,
    ends: Tensor | None,
    is_projection: bool,
    plainly: bool = False,
) -> Tensor:
    """Returns `a @ weight.T` for a projection, or else `a @ weight`. `ends` divides the rows of
    `a` among experts. `plainly` uses no instruction for bytes, and gives the same bits."""
    height, width = weight.shape[-2:]
    assert a.is_contiguous() and a.shape[1] == (width if is_projection else height)
    out = empty(len(a), height if is_projection else width)
    groups: list[Tensor | int] = [1, 0] if ends is None else [len(weight), ends]
    stored = weight.codes, weight.scales, weight.codebooks, weight.factors, weight.rotation
    call("integer_gemm", *groups, len(a), a, height, width, *stored, is_projection, plainly, out)
    return out


def encode(
    weight: Tensor, factors: Tensor, rotation: int, books: Tensor | None
) -> tuple[Tensor, Tensor]:
    (rows, width), weight = weight.shape, weight.contiguous()
    codes = torch.empty(rows, -(-width // 64) * (64 if books is None else 34), dtype=torch.uint8)
    scales, layout = torch.empty(rows, 1), (factors, rotation, books)
    call("integer_encode", rows, width, weight, weight.itemsize, *layout, codes, scales)
    return codes, scales
