"""Multiplies activations by weight matrices with the C++ GEMM kernels."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from areno.internal import IntegerMatrix, Matrix
from areno_kernels.cpu import integer, native, quantized
from areno_kernels.cpu.buffers import empty
from areno_kernels.cpu.native import call
from areno_kernels.cpu.recompute import recipe_of
from areno_kernels.gradients import gradient_buffer


def _in_pairs(weight: Matrix) -> bool:
    """Returns whether products with `weight` round their other operand, and multiply in bf16."""
    assert native.library is not None
    rows, columns = weight.shape[-2:]
    has_pairs = not rows % 2 and not columns % 2
    return native.library.multiplies_bf16 and has_pairs and vars(weight).get("rounds_inputs", False)


def matmul(a: Tensor, b: Tensor, add_to: Tensor | None = None, in_pairs: bool = False) -> Tensor:
    """Returns `a @ b`, accumulated into `add_to` if that is given.

    Each operand must have one stride of 1, and the rows of `add_to` must be contiguous.
    """
    (rows, depth), (b_rows, cols) = a.shape, b.shape
    assert b_rows == depth and a.dtype == torch.float32 and b.dtype in (a.dtype, torch.bfloat16)
    out = empty(rows, cols) if add_to is None else add_to
    operands: list[Tensor | int] = [a, *a.stride(), b, *b.stride(), b.itemsize]
    call("gemm", rows, cols, depth, *operands, out, out.stride(0), add_to is not None, in_pairs)
    return out


def _multiply(a: Tensor, weight: Matrix, ends: Tensor | None, is_projection: bool) -> Tensor:
    """Returns `a @ weight.T` for a projection, or else `a @ weight`. `ends` divides the rows of
    `a` among experts."""
    if isinstance(weight, IntegerMatrix):
        return integer.multiply(a, weight, ends, is_projection)
    in_pairs = _in_pairs(weight)
    if not isinstance(weight, Tensor):
        if quantized.is_supported(weight):
            return quantized.multiply(a, weight, ends, in_pairs, is_projection)
        weight = weight.dequantized()
    right = weight.mT if is_projection else weight
    return matmul(a, right, None, in_pairs) if ends is None else _grouped(a, right, ends, in_pairs)


def _contiguous(weight: Matrix) -> Matrix:
    return weight.contiguous() if isinstance(weight, Tensor) else weight


def _project(x: Tensor, weight: Matrix) -> Tensor:
    y = _multiply(x, weight, None, is_projection=True)
    if vars(weight).get("rounds_outputs"):
        call("round_to_bf16", *y.shape, y)
    return y


def _read_cached(store: Tensor, rows: Tensor, missing: Tensor, x: Tensor, weight: Matrix) -> Tensor:
    y = empty(len(x), len(weight))
    assert store.is_contiguous() and store.shape[1] == len(weight) and len(rows) == len(x)
    call("read_rows", *y.shape, rows.contiguous(), store, store.itemsize, y)
    return y.index_copy_(0, missing, _project(x[missing], weight)) if len(missing) else y


class _CpuLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Matrix, project: Callable[[Tensor, Matrix], Tensor]
    ) -> Tensor:
        ctx.weight = weight
        ctx.rebuild, inputs = recipe_of(x)
        ctx.save_for_backward(*(inputs if weight.requires_grad else ()))
        return project(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        grad, dweight, in_pairs = grad.contiguous(), None, _in_pairs(ctx.weight)
        if ctx.needs_input_grad[1]:
            buffer, dweight = gradient_buffer(ctx.weight)
            matmul(grad.T, ctx.rebuild(*ctx.saved_tensors), buffer, in_pairs)
        dx = _multiply(grad, ctx.weight, None, False) if ctx.needs_input_grad[0] else None
        return dx, dweight, None


def _grouped(x: Tensor, matrices: Tensor, ends: Tensor, in_pairs: bool) -> Tensor:
    groups, depth, cols = matrices.shape
    out = empty(len(x), cols)
    right: list[Tensor | int] = [matrices, *matrices.stride()[1:], matrices.itemsize]
    call("grouped_gemm", groups, ends, len(x), cols, depth, x, *right, out, in_pairs)
    return out


class _CpuGroupedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Matrix, ends: Tensor) -> Tensor:
        ctx.weight, ctx.ends = weight, ends
        ctx.save_for_backward(x)
        return _multiply(x, weight, ends, is_projection=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        grad, dweight, (x,) = grad.contiguous(), None, ctx.saved_tensors
        in_pairs = _in_pairs(ctx.weight)
        if ctx.needs_input_grad[1]:
            buffer, dweight = gradient_buffer(ctx.weight)
            for group, (first, end) in enumerate(pairwise([0, *ctx.ends.tolist()])):
                if first < end:
                    matmul(grad[first:end].T, x[first:end], buffer[group], in_pairs)
        return _multiply(grad, ctx.weight, ctx.ends, is_projection=False), dweight, None


def grouped_linear(x: Tensor, weight: Matrix, ends: Tensor) -> Tensor:
    return _CpuGroupedLinearFunction.apply(x.contiguous(), _contiguous(weight), ends.contiguous())


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    x, weight = x.contiguous(), _contiguous(weight)
    is_tracked = torch.is_grad_enabled()
    y = _CpuLinearFunction.apply(x, weight, _project) if is_tracked else _project(x, weight)
    return y if bias is None else y + bias


def cached_linear(
    x: Tensor, weight: Matrix, store: Tensor, rows: Tensor, missing: Tensor
) -> Tensor:
    project = partial(_read_cached, store, rows, missing)
    return _CpuLinearFunction.apply(x.contiguous(), _contiguous(weight), project)
