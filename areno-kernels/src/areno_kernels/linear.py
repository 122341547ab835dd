"""Products with a weight matrix. Their gradients are added to `weight.grad` in place, which
spares a matrix-sized temporary and a pass over it for every micro-batch."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from areno_kernels.buffers import empty
from areno_kernels.native import call
from areno_kernels.recompute import recipe_of


def matmul(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    """a @ b, for matrices that are contiguous or the transpose of one that is."""
    (rows, depth), (b_rows, cols) = a.shape, b.shape
    assert b_rows == depth and b.dtype == a.dtype
    out = empty(rows, cols) if add_to is None else add_to
    call("gemm", rows, cols, depth, a, *a.stride(), b, *b.stride(), out, add_to is not None)
    return out


def _gradient_buffer(weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """Where to add `weight`'s gradient, and what to hand to autograd."""
    if not isinstance(weight, torch.nn.Parameter):
        fresh = torch.zeros_like(weight)
        return fresh, fresh
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    assert weight.grad.is_contiguous()
    return weight.grad, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.rebuild, inputs = recipe_of(x)
        ctx.save_for_backward(*(inputs if weight.requires_grad else ()))
        return matmul(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        grad, dweight = grad.contiguous(), None
        if ctx.needs_input_grad[1]:
            buffer, dweight = _gradient_buffer(ctx.weight)
            matmul(grad.T, ctx.rebuild(*ctx.saved_tensors), add_to=buffer)
        return matmul(grad, ctx.weight) if ctx.needs_input_grad[0] else None, dweight


def _grouped(x: Tensor, matrices: Tensor, counts: Sequence[int]) -> Tensor:
    out = empty(len(x), matrices.shape[2])
    for group, rows in _groups(counts):
        out[rows] = matmul(x[rows], matrices[group])
    return out


def _groups(counts: Sequence[int]) -> Iterator[tuple[int, slice]]:
    ends = enumerate(accumulate(counts))
    return ((group, slice(end - counts[group], end)) for group, end in ends if counts[group])


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: Sequence[int]) -> Tensor:
        ctx.weight, ctx.counts = weight, counts
        ctx.save_for_backward(x)
        return _grouped(x, weight.mT, counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        grad, dweight, (x,) = grad.contiguous(), None, ctx.saved_tensors
        if ctx.needs_input_grad[1]:
            buffer, dweight = _gradient_buffer(ctx.weight)
            for group, rows in _groups(ctx.counts):
                matmul(grad[rows].T, x[rows], add_to=buffer[group])
        return _grouped(grad, ctx.weight, ctx.counts), dweight, None


def grouped_linear(x: Tensor, weight: Tensor, counts: Sequence[int]) -> Tensor:
    return _GroupedLinear.apply(x.contiguous(), weight.contiguous(), counts)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor) -> Tensor:
        ctx.weight, ctx.tokens = weight, tokens
        return weight.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        buffer, dweight = _gradient_buffer(ctx.weight)
        buffer.index_add_(0, ctx.tokens, grad)
        return dweight, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, weight = x.contiguous(), weight.contiguous()
    y = _Linear.apply(x, weight) if torch.is_grad_enabled() else matmul(x, weight.T)
    return y if bias is None else y + bias


def embedding(weight: Tensor, tokens: Tensor) -> Tensor:
    return _Embedding.apply(weight.contiguous(), tokens)
