"""This module multiplies activations by weight matrices with the C++ GEMM kernels."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from areno_kernels.cpu.buffers import empty
from areno_kernels.cpu.native import call
from areno_kernels.cpu.recompute import recipe_of
from areno_kernels.gradients import gradient_buffer


def matmul(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Returns `a @ b`, accumulated into `add_to` if that is given.

    Each matrix must be contiguous, or the transpose of a contiguous matrix.
    """
    (rows, depth), (b_rows, cols) = a.shape, b.shape
    assert b_rows == depth and b.dtype in (a.dtype, torch.bfloat16)
    out = empty(rows, cols) if add_to is None else add_to
    adds = add_to is not None
    call("gemm", rows, cols, depth, a, *a.stride(), b, *b.stride(), b.itemsize, out, adds)
    return out


class _CpuLinearFunction(torch.autograd.Function):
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
            buffer, dweight = gradient_buffer(ctx.weight)
            matmul(grad.T, ctx.rebuild(*ctx.saved_tensors), add_to=buffer)
        return matmul(grad, ctx.weight) if ctx.needs_input_grad[0] else None, dweight


def _grouped(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    groups, depth, cols = matrices.shape
    out, sizes = empty(len(x), cols), (len(x), cols, depth)
    call(
        "grouped_gemm",
        groups,
        ends,
        *sizes,
        x,
        matrices,
        *matrices.stride()[1:],
        matrices.itemsize,
        out,
    )
    return out


class _CpuGroupedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.weight, ctx.ends = weight, ends
        ctx.save_for_backward(x)
        return _grouped(x, weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        grad, dweight, (x,) = grad.contiguous(), None, ctx.saved_tensors
        if ctx.needs_input_grad[1]:
            buffer, dweight = gradient_buffer(ctx.weight)
            for group, (first, end) in enumerate(pairwise([0, *ctx.ends.tolist()])):
                if first < end:
                    matmul(grad[first:end].T, x[first:end], add_to=buffer[group])
        return _grouped(grad, ctx.weight, ctx.ends), dweight, None


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return _CpuGroupedLinearFunction.apply(x.contiguous(), weight.contiguous(), ends.contiguous())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, weight = x.contiguous(), weight.contiguous()
    y = _CpuLinearFunction.apply(x, weight) if torch.is_grad_enabled() else matmul(x, weight.T)
    return y if bias is None else y + bias
