"""Triton kernels that add all of a projection's LoRA terms to its outputs, in two launches."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.internal import LowRankTerm
from areno_kernels.gpu.chips import uses_tensor_cores
from areno_kernels.gpu.launch import blocks, launch
from areno_kernels.gpu.linear import add_product
from areno_kernels.gpu.tiles import product
from areno_kernels.gradients import gradient_buffer

_RANKS, _COLS = 16, 128  # of a tile
# With few tokens, the inputs are split among this many programs, to keep the whole GPU busy.
_FEW_TOKENS, _SPLITS = 1024, 8


@triton.jit
def _inner_tile(inner, term, split, rows, ranks, count, SPLITS: tl.constexpr, RANK: tl.constexpr):
    """Points at `rows` and `ranks` of `inner` [terms, SPLITS, tokens, RANK]."""
    return inner + ((term * SPLITS + split) * count + rows[:, None]) * RANK + ranks[None, :]


@triton.jit(do_not_specialize=["count"])
def _down(
    x, matrices, inner, count, depth, RANKS: tl.constexpr, RANK: tl.constexpr,
    SPLITS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Multiplies one split of the inputs by `STEP` ranks of one term's down matrix."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    split, own = tl.program_id(1) % SPLITS, tl.program_id(2)
    ranks, is_row = tl.program_id(1) // SPLITS * STEP + tl.arange(0, STEP), rows[:, None] < count
    matrix, rank = matrices[0], RANKS[0]
    for term in tl.static_range(1, len(matrices)):
        if own == term:
            matrix, rank = matrices[term], RANKS[term]
    total = tl.zeros((ROWS, STEP), tl.float32)
    for done in range(split * DEPTH, depth, SPLITS * DEPTH):
        steps = done + tl.arange(0, DEPTH)
        left = tl.load(x + rows[:, None] * depth + steps[None, :], is_row & (steps < depth), 0)
        inside = (ranks[None, :] < rank) & (steps[:, None] < depth)
        total = product(left, tl.load(matrix + ranks * depth + steps[:, None], inside, 0), total)
    tl.store(_inner_tile(inner, own, split, rows, ranks, count, SPLITS, RANK), total, is_row)


@triton.jit(do_not_specialize=["count"])
def _up(
    y, matrices, inner, count, width, scales, FIRSTS: tl.constexpr, WIDTHS: tl.constexpr,
    RANKS: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr,
    STEP: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Adds one tile of one term to `y`. A narrower term's last programs have nothing to do."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    cols, is_row = tl.program_id(1) * COLS + tl.arange(0, COLS), rows[:, None] < count
    for term in tl.static_range(len(matrices)):
        if (tl.program_id(2) == term) & (tl.program_id(1) * COLS < WIDTHS[term]):
            is_col, total = cols[None, :] < WIDTHS[term], tl.zeros((ROWS, COLS), tl.float32)
            for done in range(0, RANKS[term], STEP):
                ranks, summed = done + tl.arange(0, STEP), tl.zeros((ROWS, STEP), tl.float32)
                for split in tl.static_range(SPLITS):
                    at = _inner_tile(inner, term, split, rows, ranks, count, SPLITS, RANK)
                    summed += tl.load(at, is_row, 0)
                inside = is_col & (ranks[:, None] < RANKS[term])
                up = tl.load(matrices[term] + cols * RANKS[term] + ranks[:, None], inside, 0)
                total = product((summed * scales[term]).to(up.dtype), up, total)
            own = y + rows[:, None] * width + FIRSTS[term] + cols[None, :]
            tl.store(own, tl.load(own, is_row & is_col).to(tl.float32) + total, is_row & is_col)


def _add(y: Tensor, x: Tensor, terms: Sequence[LowRankTerm]) -> Tensor:
    """Adds the terms to `y`, and returns their inner activations [terms, splits, tokens, rank]."""
    firsts, downs, ups, scales = zip(*terms, strict=True)
    (count, depth), ranks, widths = x.shape, tuple(map(len, downs)), tuple(map(len, ups))
    splits, rows = (
        (_SPLITS, 16) if count <= _FEW_TOKENS else (1, 64 if uses_tensor_cores(x) else 32)
    )
    steps, tiles = blocks(max(ranks), _RANKS), blocks(count, rows)
    inner = x.new_empty(len(terms), splits, count, steps * _RANKS, dtype=torch.float32)
    sizes = {"RANKS": ranks, "RANK": steps * _RANKS, "SPLITS": splits, "ROWS": rows, "STEP": _RANKS}
    grid = tiles, steps * splits, len(terms)
    launch(_down, grid, x, downs, inner, count, depth, DEPTH=128 // x.itemsize, **sizes)
    grid = tiles, blocks(max(widths), _COLS), len(terms)
    arguments = y, ups, inner, count, y.shape[1], tuple(map(float, scales))
    launch(_up, grid, *arguments, FIRSTS=firsts, WIDTHS=widths, COLS=_COLS, **sizes)
    return inner


class _TritonLowRankFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, terms: Sequence[LowRankTerm], *_: Tensor) -> Tensor:
        ctx.terms = terms
        ctx.save_for_backward(x, _add(y, x, terms).sum(1))
        ctx.mark_dirty(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, inners), dx, found = ctx.saved_tensors, None, []
        for (first, down, up, scale), inner in zip(ctx.terms, inners, strict=True):
            own = grad.narrow(1, first, len(up))
            d_inner, scaled = (own @ up).mul_(scale), (inner[:, : len(down)] * scale).to(x.dtype)
            for matrix, left, right in ((down, d_inner, x), (up, own, scaled)):
                buffer, d_matrix = gradient_buffer(matrix)
                add_product(buffer, left.T, right)
                found.append(d_matrix)
            if ctx.needs_input_grad[1]:
                dx = d_inner @ down if dx is None else dx.addmm_(d_inner, down)
        return grad, dx, None, *found


def add_low_rank(y: Tensor, x: Tensor, terms: Sequence[LowRankTerm]) -> Tensor:
    y, x = y.contiguous(), x.contiguous()
    if not torch.is_grad_enabled():
        _add(y, x, terms)
        return y
    return _TritonLowRankFunction.apply(y, x, terms, *(m for term in terms for m in term[1:3]))
