"""Products with a quantized matrix.

A few rows are bound by memory, so a kernel dequantizes each tile as it multiplies. More rows are
bound by arithmetic, so the matrix is dequantized into scratch memory, and cuBLAS multiplies.
Experts always take the first way, because their rows are counted only on the device.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.plugin import QuantizedMatrix
from areno_kernels.gpu.chips import uses_tensor_cores
from areno_kernels.gpu.launch import blocks, launch, padded
from areno_kernels.gpu.tiles import group_of_tile, product

_FEW_ROWS = 32  # for each matrix
# A decode step has few rows, so narrow tiles are needed to occupy the chip.
_NARROW_TILE, _WIDE_TILE = (16, 32), (128, 128)
_SCRATCH_VALUES = 1 << 25  # 64 MiB in bf16


@triton.jit
def _values(
    codes, scales, table, line, place, width, is_real, BITS: tl.constexpr, BLOCK: tl.constexpr
):
    """Returns the matrix's values in the rows `line` and the columns `place`, in fp32."""
    at = line.to(tl.int64) * width + place
    code = tl.load(codes + at // (8 // BITS), is_real, 0).to(tl.int32)
    if BITS == 4:
        code = (code >> (place % 2 * 4)) & 15
    return tl.load(table + code) * tl.load(scales + at // BLOCK, is_real, 0)


@triton.jit(do_not_specialize=["top", "height"])
def _dequantize(
    codes, scales, table, out, top, height, left, columns, width,
    BITS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Writes the part of the matrix that starts at (`top`, `left`) to `out` [height, columns]."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    inside = (rows < height) & (cols < columns)
    values = _values(codes, scales, table, top + rows, left + cols, width, inside, BITS, BLOCK)
    tl.store(out + rows.to(tl.int64) * columns + cols, values, inside)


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
            line += group * height
            right = _values(codes, scales, table, line, place, width, is_real, BITS, BLOCK)
            total = product(left, right.to(left.dtype), total)
        tl.store(out + rows * outputs + cols, total, (rows < end) & (cols < outputs))


def _dequantized(weight: QuantizedMatrix, rows: range, cols: range, like: Tensor) -> Tensor:
    out = like.new_empty(len(rows), len(cols))
    launch(
        _dequantize,
        (blocks(len(rows), 8), blocks(len(cols), 256)),
        *(weight.codes, weight.scales, weight.table, out),
        *(rows.start, len(rows), cols.start, len(cols), weight.shape[1]),
        BITS=weight.bits, BLOCK=weight.block, ROWS=8, COLS=256,
    )  # fmt: skip
    return out


def _through_scratch(a: Tensor, weight: QuantizedMatrix, is_projection: bool) -> Tensor:
    """Dequantizes the weights of some of the outputs at a time, so that no sum is cut in two."""
    depth, outputs = range(a.shape[1]), range(weight.shape[0 if is_projection else 1])
    out, size = (
        a.new_empty(len(a), len(outputs)),
        max(1, _SCRATCH_VALUES // len(depth) // 128) * 128,
    )
    for first in outputs[::size]:
        own = outputs[first : first + size]
        part = _dequantized(weight, *((own, depth) if is_projection else (depth, own)), a)
        torch.mm(a, part.T if is_projection else part, out=out[:, first : first + size])
    return out


def _multiply(
    a: Tensor, weight: QuantizedMatrix, ends: Tensor | None, is_projection: bool
) -> Tensor:
    if ends is None and len(a) > _FEW_ROWS:
        return _through_scratch(a, weight, is_projection)
    height, width = weight.shape[-2:]
    outputs, groups = height if is_projection else width, 1 if ends is None else len(weight)
    is_wide = len(a) > _FEW_ROWS * groups and uses_tensor_cores(a)
    rows, cols = _WIDE_TILE if is_wide else _NARROW_TILE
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
