"""Adds LoRA's terms straight into a projection's outputs, with no wide temporary."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from areno.internal import LowRankTerm
from areno_kernels.cpu.linear import matmul
from areno_kernels.cpu.native import call
from areno_kernels.cpu.recompute import recipe_of
from areno_kernels.gradients import gradient_buffer

_FEW_ROWS = 128  # more rows repay packing the matrices


def _add(y: Tensor, x: Tensor, terms: Sequence[LowRankTerm]) -> list[Tensor]:
    """Adds the terms to `y`, and returns each one's scaled inner activations [tokens, rank]."""
    inners = [matmul(x, term.down.T).mul_(term.scale) for term in terms]
    for term, inner in zip(terms, inners, strict=True):
        matmul(inner, term.up.T, add_to=y.narrow(1, term.first, len(term.up)))
    return inners


class _CpuLowRankFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, terms: Sequence[LowRankTerm], *_: Tensor) -> Tensor:
        ctx.terms, (ctx.rebuild, inputs) = terms, recipe_of(x)
        ctx.save_for_backward(*_add(y, x, terms), *inputs)
        ctx.mark_dirty(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, terms, saved = grad.contiguous(), ctx.terms, ctx.saved_tensors
        x, dx, dmatrices = ctx.rebuild(*saved[len(terms) :]), None, []
        for term, inner in zip(terms, saved, strict=False):
            own = grad.narrow(1, term.first, len(term.up))
            dinner = matmul(own, term.up).mul_(term.scale)
            for matrix, left, right in ((term.down, dinner, x), (term.up, own, inner)):
                buffer, dmatrix = gradient_buffer(matrix)
                matmul(left.T, right, add_to=buffer)
                dmatrices.append(dmatrix)
            if ctx.needs_input_grad[1]:
                dx = matmul(dinner, term.down, add_to=dx)
        return grad, dx, None, *dmatrices


def _add_by_row(
    y: Tensor, x: Tensor, adapters: Sequence[Sequence[LowRankTerm]], chosen: Tensor | int
) -> Tensor:
    tail: list[Tensor | float] = []
    for index, terms in enumerate(adapters):
        for first, down, up, scale in terms:
            assert all(each.is_contiguous() and each.dtype == x.dtype for each in (down, up))
            tail += index, first, *up.shape, down, up, float(scale)
    call("add_low_rank", *y.shape, x.shape[1], y, x, chosen, sum(map(len, adapters)), *tail)
    return y


def add_low_rank_by_row(
    y: Tensor, x: Tensor, adapters: Sequence[Sequence[LowRankTerm]], chosen: Tensor
) -> Tensor:
    return _add_by_row(y.contiguous(), x.contiguous(), adapters, chosen.contiguous())


def add_low_rank(y: Tensor, x: Tensor, terms: Sequence[LowRankTerm]) -> Tensor:
    y, x = y.contiguous(), x.contiguous()
    if torch.is_grad_enabled():
        matrices = (matrix for term in terms for matrix in (term.down, term.up))
        return _CpuLowRankFunction.apply(y, x, terms, *matrices)
    if len(x) <= _FEW_ROWS:
        return _add_by_row(y, x, [terms], 0)
    _add(y, x, terms)
    return y
