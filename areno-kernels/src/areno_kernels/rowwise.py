"""Norms, rotations and activations."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from areno_kernels.buffers import empty
from areno_kernels.native import call
from areno_kernels.recompute import with_recipe


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y, dim = empty(*x.shape), x.shape[-1]
    call("rms_norm", x.numel() // dim, dim, eps, x, weight, y)
    return y


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return _rms_norm(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        dim, grad = len(weight), grad.contiguous()
        dx, dweight = empty(*x.shape), x.new_zeros(torch.get_num_threads(), dim)
        call("rms_norm_backward", x.numel() // dim, dim, ctx.eps, x, weight, grad, dx, dweight)
        return dx, dweight.sum(0), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    assert x.shape[-1:] == weight.shape and weight.dtype == x.dtype
    x, weight = x.contiguous(), weight.contiguous()
    if not torch.is_grad_enabled():
        return _rms_norm(x, weight, eps)
    return with_recipe(_RMSNorm.apply(x, weight, eps), partial(_rms_norm, eps=eps), x, weight)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    x = x.contiguous()
    y = empty(*x.shape)
    call("rope", *x.shape[:2], cos.shape[1], sign, x, cos, sin, y)
    return y


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return _rotate(grad, cos, sin, -1), None, None


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    assert cos.shape == sin.shape == (x.shape[0], x.shape[2] / 2) and cos.dtype == x.dtype
    cos, sin = cos.contiguous(), sin.contiguous()
    return _Rope.apply(x, cos, sin) if torch.is_grad_enabled() else _rotate(x, cos, sin, 1)


def _swiglu(x: Tensor) -> Tensor:
    y = empty(x.shape[0], x.shape[1] // 2)
    call("swiglu", *y.shape, x, y)
    return y


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _swiglu(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        dx = empty(*x.shape)
        call("swiglu_backward", *grad.shape, x, grad.contiguous(), dx)
        return dx


def swiglu(x: Tensor) -> Tensor:
    x = x.contiguous()
    return with_recipe(_SwiGLU.apply(x), _swiglu, x) if torch.is_grad_enabled() else _swiglu(x)
