"""Triton kernels that compute RMSNorm, alone or fused with a residual add."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno_kernels.gpu.launch import blocks, launch, padded
from areno_kernels.layout import by_head

_MOST_PARTS = 512  # the most partial sums that the weight's gradient is split into


def _tile(dim: int) -> dict[str, int]:
    width = padded(dim)
    return {"ROWS": max(1, 2048 // width), "WIDTH": width, "num_warps": 4 if width <= 2048 else 8}


@triton.jit(do_not_specialize=["count"])
def _norm(
    x, token_stride, head_stride, other, weight, total, y, count, heads, dim, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, WIDTH)[None, :]
    inside = (rows < count) & (cols < dim)
    values = tl.load(
        x + rows // heads * token_stride + rows % heads * head_stride + cols, inside, 0
    )
    if other is not None:
        values += tl.load(other + rows * dim + cols, inside, 0)
        tl.store(total + rows * dim + cols, values, inside)
    values = values.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / dim + eps)[:, None]
    tl.store(y + rows * dim + cols, values * scale * tl.load(weight + cols, cols < dim), inside)


@triton.jit(do_not_specialize=["count"])
def _norm_backward(
    x, token_stride, head_stride, weight, dy, d_total, dx, d_weight, count, heads, dim, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    part, cols = tl.program_id(0), tl.arange(0, WIDTH)[None, :]
    gain = tl.load(weight + cols, cols < dim, 0)
    d_gain = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(part * ROWS, count, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        inside = (rows < count) & (cols < dim)
        at = rows // heads * token_stride + rows % heads * head_stride + cols
        values = tl.load(x + at, inside, 0).to(tl.float32)
        grad = tl.load(dy + rows * dim + cols, inside, 0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 1) / dim + eps)[:, None]
        unit = values * scale
        d_gain += grad * unit
        grad = (grad * gain - unit * (tl.sum(grad * gain * unit, 1) / dim)[:, None]) * scale
        if d_total is not None:
            grad += tl.load(d_total + rows * dim + cols, inside, 0)
        tl.store(dx + rows * dim + cols, grad, inside)
    tl.store(d_weight + part * dim + cols, tl.sum(d_gain, 0)[None, :], cols < dim)


class _TritonRMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, other: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor | None, Tensor]:
        y, total = x.new_empty(x.shape), None if other is None else x.new_empty(x.shape)
        tokens, heads, dim = (x := by_head(x)).shape
        ctx.sizes, tile = (tokens * heads, heads, dim, eps), _tile(dim)
        tensors = x, *x.stride()[:2], other, weight, total, y
        launch(_norm, (blocks(tokens * heads, tile["ROWS"]),), *tensors, *ctx.sizes, **tile)
        ctx.save_for_backward(x if total is None else total, weight)
        return total, y

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x, tile = by_head(x), _tile(len(weight))
        parts = min(_MOST_PARTS, blocks(ctx.sizes[0], tile["ROWS"]))
        dx, d_weight = dy.new_empty(dy.shape), weight.new_empty(parts, len(weight))
        grads = dy.contiguous(), None if d_total is None else d_total.contiguous(), dx, d_weight
        launch(_norm_backward, (parts,), x, *x.stride()[:2], weight, *grads, *ctx.sizes, **tile)
        return dx, None if d_total is None else dx, d_weight.sum(0), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _TritonRMSNormFunction.apply(x, None, weight.contiguous(), eps)[1]


def add_rms_norm(x: Tensor, y: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _TritonRMSNormFunction.apply(x, y.contiguous(), weight.contiguous(), eps)
