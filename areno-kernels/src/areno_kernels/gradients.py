"""A weight's gradient is added to `weight.grad` in place, which spares a matrix-sized temporary
and a pass over it for every micro-batch."""

from typing import Any

import torch
from torch import Tensor


def gradient_buffer(weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """Where to add `weight`'s gradient, and what to hand to autograd."""
    if not (isinstance(weight, torch.nn.Parameter) and weight.grad_dtype == torch.float32):
        fresh = torch.zeros_like(weight, dtype=torch.float32)
        return fresh, fresh
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight, dtype=torch.float32)
    assert weight.grad.is_contiguous()
    return weight.grad, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor) -> Tensor:
        ctx.weight, ctx.tokens = weight, tokens
        return weight.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        buffer, dweight = gradient_buffer(ctx.weight)
        buffer.index_add_(0, ctx.tokens, grad.float())
        return dweight, None


def embedding(weight: Tensor, tokens: Tensor) -> Tensor:
    return _Embedding.apply(weight.contiguous(), tokens)
