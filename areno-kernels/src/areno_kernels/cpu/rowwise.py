"""Runs the C++ kernels for RMSNorm, RoPE, activations and cache writes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from areno.plugin import activate as activate_op
from areno_kernels.cpu.buffers import empty
from areno_kernels.cpu.native import call
from areno_kernels.cpu.recompute import with_recipe
from areno_kernels.layout import by_head

_BACKWARDS: dict[str, Callable[..., Tensor]] = {
    "sigmoid": torch.ops.aten.sigmoid_backward,
    "silu": torch.ops.aten.silu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


def _strided(x: Tensor) -> list[Tensor | int]:
    x = by_head(x)
    return [*x.shape, x, *x.stride()[:2]]


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y = empty(*x.shape)
    call("rms_norm", *_strided(x), eps, weight, y)
    return y


class _CpuRMSNormFunction(torch.autograd.Function):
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
    if not torch.is_grad_enabled():
        return _rms_norm(x, weight.contiguous(), eps)
    x, weight = x.contiguous(), weight.contiguous()
    return with_recipe(
        _CpuRMSNormFunction.apply(x, weight, eps), partial(_rms_norm, eps=eps), x, weight
    )


def add_rms_norm(x: Tensor, y: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if torch.is_grad_enabled():
        return (total := x + y), rms_norm(total, weight, eps)
    total, normed = empty(*x.shape), empty(*x.shape)
    inputs = x.contiguous(), y.contiguous(), weight.contiguous()
    call("add_rms_norm", x.numel() // len(weight), len(weight), eps, *inputs, total, normed)
    return total, normed


def write_cache(store: Tensor, slots: Tensor, x: Tensor) -> None:
    assert store.is_contiguous() and store.shape[1:] == x.shape[1:]
    rows = _strided((x if x.ndim == 3 else x.flatten(1)).float())
    call("write_cache", *rows, slots.contiguous(), store, store.itemsize)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    y = empty(*x.shape)
    call("rope", *_strided(x), sign, cos, sin, y)
    return y


class _CpuRopeFunction(torch.autograd.Function):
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
    return (
        _CpuRopeFunction.apply(x, cos, sin) if torch.is_grad_enabled() else _rotate(x, cos, sin, 1)
    )


def _activate(x: Tensor, name: str) -> Tensor:
    rows, y = x.reshape(-1, x.shape[-1]), empty(*x.shape)
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    call("activate", *rows.shape, rows.stride(0), name != "sigmoid", name == "gelu_tanh", rows, y)
    return y


class _CpuActivationFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str) -> Tensor:
        y, ctx.activation = _activate(x, name), name
        ctx.save_for_backward(y if name == "sigmoid" else x)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _BACKWARDS[ctx.activation](grad, *ctx.saved_tensors), None


def activate(x: Tensor, name: Any) -> Tensor:
    if name not in _BACKWARDS or not x.ndim or not x.numel():
        # torch's two ways differ in the last bit of an fp64 value, which the rounding removes.
        return activate_op.reference(x.double(), name).float()
    return _CpuActivationFunction.apply(x, name) if torch.is_grad_enabled() else _activate(x, name)


def _gate(x: Tensor, is_gelu: bool) -> Tensor:
    y = empty(x.shape[0], x.shape[1] // 2)
    call("gated", *y.shape, is_gelu, x, y)
    return y


class _CpuGateFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, is_gelu: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.is_gelu = is_gelu
        return _gate(x, is_gelu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        dx = empty(*x.shape)
        call("gated_backward", *grad.shape, ctx.is_gelu, x, grad.contiguous(), dx)
        return dx, None


def gated(x: Tensor, is_gelu: bool) -> Tensor:
    """Computes GeGLU if `is_gelu`, or else SwiGLU, of `x` [tokens, 2 * dim]."""
    x = x.contiguous()
    if not torch.is_grad_enabled():
        return _gate(x, is_gelu)
    return with_recipe(_CpuGateFunction.apply(x, is_gelu), partial(_gate, is_gelu=is_gelu), x)
