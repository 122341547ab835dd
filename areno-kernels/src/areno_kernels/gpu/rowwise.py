"""Triton kernels that compute RoPE and gated activations, and write to the cache."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno_kernels.gpu.launch import blocks, launch, padded
from areno_kernels.layout import by_head

_BLOCK = 2048


@triton.jit(do_not_specialize=["count"])
def _rope(
    x, token_stride, head_stride, cos, sin, y, count, heads, half, sign,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, WIDTH)[None, :]
    inside, tokens = (rows < count) & (cols < half), rows // heads
    c = tl.load(cos + tokens * half + cols, inside)
    s = tl.load(sin + tokens * half + cols, inside) * sign
    x += tokens * token_stride + rows % heads * head_stride + cols
    low, high = tl.load(x, inside).to(tl.float32), tl.load(x + half, inside).to(tl.float32)
    tl.store(y + rows * 2 * half + cols, low * c - high * s, inside)
    tl.store(y + rows * 2 * half + half + cols, high * c + low * s, inside)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    x, y, (tokens, heads, dim) = by_head(x), x.new_empty(x.shape), x.shape
    rows = max(1, _BLOCK // padded(dim))
    arguments = x, *x.stride()[:2], cos, sin, y, tokens * heads, heads, dim // 2, sign
    launch(_rope, (blocks(tokens * heads, rows),), *arguments, ROWS=rows, WIDTH=padded(dim // 2))
    return y


class _TritonRopeFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _rotate(x, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return _rotate(grad, cos, sin, -1.0), None, None


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _TritonRopeFunction.apply(x, cos.contiguous(), sin.contiguous())


@triton.jit
def _gated(x, dy, out, dim, GELU: tl.constexpr, BLOCK: tl.constexpr):
    """Writes the gated activation of `x` to `out` or, if `dy` is given, the gradient of `x`."""
    row, cols = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, at = cols < dim, row * 2 * dim + cols
    gate = tl.load(x + at, inside, 0).to(tl.float32)
    value = tl.load(x + at + dim, inside, 0).to(tl.float32)
    # Both activations are gate * sigmoid(inner).
    if GELU:
        inner = 1.59576912 * (gate + 0.044715 * gate * gate * gate)
        slope = 1.59576912 * (1 + 3 * 0.044715 * gate * gate)
    else:
        inner, slope = gate, 1.0
    opening = tl.sigmoid(inner)
    if dy is None:
        tl.store(out + row * dim + cols, gate * opening * value, inside)
    else:
        grad = tl.load(dy + row * dim + cols, inside, 0).to(tl.float32) * opening
        tl.store(out + at, grad * value * (1 + gate * (1 - opening) * slope), inside)
        tl.store(out + at + dim, grad * gate, inside)


def _gate(x: Tensor, dy: Tensor | None, is_gelu: bool) -> Tensor:
    rows, dim = len(x), x.shape[1] // 2
    out = x.new_empty(rows, dim) if dy is None else torch.empty_like(x)
    launch(_gated, (rows, blocks(dim, 1024)), x, dy, out, dim, GELU=is_gelu, BLOCK=1024)
    return out


class _TritonGateFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, is_gelu: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.is_gelu = is_gelu
        return _gate(x, None, is_gelu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _gate(ctx.saved_tensors[0], grad.contiguous(), ctx.is_gelu), None


def gated(x: Tensor, is_gelu: bool) -> Tensor:
    """Computes GeGLU if `is_gelu`, or else SwiGLU, of `x` [tokens, 2 * dim]."""
    return _TritonGateFunction.apply(x.contiguous(), is_gelu)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _write(x, token_stride, head_stride, slots, store, width, dim, BLOCK: tl.constexpr):
    token, cols = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(
        x + token * token_stride + cols // dim * head_stride + cols % dim, cols < width
    )
    tl.store(store + tl.load(slots + token) * width + cols, values, cols < width)


def write_cache(store: Tensor, slots: Tensor, x: Tensor) -> None:
    assert store.is_contiguous() and store.shape[1:] == x.shape[1:] and slots.dtype == torch.int64
    tokens, heads, dim = (x := by_head(x if x.ndim == 3 else x.flatten(1))).shape
    arguments = x, *x.stride()[:2], slots.contiguous(), store, heads * dim, dim
    launch(_write, (tokens, blocks(heads * dim, 512)), *arguments, BLOCK=512)
