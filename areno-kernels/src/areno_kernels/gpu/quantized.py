"""A Triton kernel that multiplies by a quantized matrix, and dequantizes one tile at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.plugin import QuantizedMatrix
from areno_kernels.gpu.launch import blocks, launch, padded
from areno_kernels.gpu.tiles import group_of_tile, product

# A decode step has few rows, so narrow tiles are needed to occupy the chip.
_FEW_ROWS, _MANY_ROWS = (16, 32), (128, 128)


@triton.jit(do_not_specialize=["count", "groups"])
def _quantized_product(
    a, codes, scales, table, out, ends, count, groups, height, width,
    BITS: tl.constexpr, BLOCK: tl.constexpr, IS_PROJECTION: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Computes one tile of `a @ w.T` for a projection, or else of `a @ w`, for w [height, width].
    With `GROUPS`, each group of rows has a matrix of its own."""
    if GROUPS:
        group, first, end = group_of_tile(ends, groups, tl.program_id(0), GROUPS, ROWS)
    else:
        group, first, end = 0, tl.program_id(0) * ROWS, count
    if first < end:
        if IS_PROJECTION:
            outputs, depth = height, width
        else:
            outputs, depth = width, height
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        cols = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
        total = tl.zeros((ROWS, COLS), tl.float32)
        for done in range(0, depth, DEPTH):
            steps = done + tl.arange(0, DEPTH)
            inside = (rows < end) & (steps[None, :] < depth)
            left = tl.load(a + rows * depth + steps[None, :], inside, 0)
            if IS_PROJECTION:
                line, place = cols, steps[:, None]
            else:
                line, place = steps[:, None], cols
            is_real = (line < height) & (place < width)
            at = (line.to(tl.int64) + group * height) * width + place
            code = tl.load(codes + at // (8 // BITS), is_real, 0).to(tl.int32)
            if BITS == 4:
                code = (code >> (place % 2 * 4)) & 15
            right = tl.load(table + code) * tl.load(scales + at // BLOCK, is_real, 0)
            total = product(left, right.to(left.dtype), total)
        tl.store(out + rows * outputs + cols, total, (rows < end) & (cols < outputs))


def _multiply(
    a: Tensor, weight: QuantizedMatrix, ends: Tensor | None, is_projection: bool
) -> Tensor:
    height, width = weight.shape[-2:]
    outputs, groups = height if is_projection else width, 1 if ends is None else len(weight)
    rows, cols = _FEW_ROWS if len(a) <= 32 * groups else _MANY_ROWS
    # Rows after the last group belong to other ranks' experts, and must be 0.
    out = (a.new_empty if ends is None else a.new_zeros)(len(a), outputs)
    launch(
        _quantized_product,
        (len(a) // rows + min(groups, len(a)), blocks(outputs, cols)),
        *(a, weight.codes, weight.scales, weight.table, out, a if ends is None else ends),
        *(len(a), groups, height, width),
        BITS=weight.bits, BLOCK=weight.block, IS_PROJECTION=is_projection,
        GROUPS=0 if ends is None else padded(groups, 256),
        ROWS=rows, COLS=cols, DEPTH=64 // a.itemsize, num_warps=rows // 32 + 4, num_stages=2,
    )  # fmt: skip
    return out


class _TritonQuantizedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QuantizedMatrix, ends: Tensor | None) -> Tensor:
        ctx.weight, ctx.ends = weight, ends
        return _multiply(x, weight, ends, is_projection=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(grad.contiguous(), ctx.weight, ctx.ends, is_projection=False), None, None


def quantized_linear(x: Tensor, weight: QuantizedMatrix, ends: Tensor | None = None) -> Tensor:
    return _TritonQuantizedLinearFunction.apply(x.contiguous(), weight, ends)
