"""Runs plain matrix products on cuBLAS, and sums weight gradients straight into fp32.

Autograd would round each micro-batch's gradient to 16 bits, and then add it in a second pass.
"""

from typing import Any

import torch
from torch import Tensor

from areno.internal import Matrix
from areno.plugin import linear as op
from areno_kernels.gpu.quantized import quantized_linear
from areno_kernels.gradients import gradient_buffer


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Adds `a @ b` to `total`, which is fp32 whatever the operands are."""
    if a.dtype == torch.float32:
        total.addmm_(a, b)
    else:
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)


def fp32_product(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a @ b` without rounding it to the operands' type."""
    return a @ b if a.dtype == torch.float32 else torch.mm(a, b, out_dtype=torch.float32)


class _GpuLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(x)
        return op.reference(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (buffer, d_weight) = ctx.saved_tensors, gradient_buffer(ctx.weight)
        add_product(buffer, grad.T, x)
        dx = grad @ ctx.weight if ctx.needs_input_grad[0] else None
        return dx, d_weight, grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, Tensor):
        y = quantized_linear(x, weight)
        return y if bias is None else y + bias.to(y.dtype)
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    return (_GpuLinearFunction.apply if is_trained else op.reference)(x, weight, bias)
