"""Adds a weight's gradient to `weight.grad` in place.

Accumulating in place saves a matrix-sized temporary, and a pass over it, for every micro-batch.
"""

from typing import Any

import torch
from torch import Tensor


def gradient_buffer(weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns the buffer to add `weight`'s gradient to, and the value to return to autograd.

    For a parameter with fp32 gradients, the buffer is `weight.grad` and autograd gets None. For any
    other tensor, both are the same new fp32 tensor.
    """
    if not (isinstance(weight, torch.nn.Parameter) and weight.grad_dtype == torch.float32):
        fresh = torch.zeros_like(weight, dtype=torch.float32)
        return fresh, fresh
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight, dtype=torch.float32)
    assert weight.grad.is_contiguous()
    return weight.grad, None


class _InPlaceEmbeddingFunction(torch.autograd.Function):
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
    return _InPlaceEmbeddingFunction.apply(weight.contiguous(), tokens)
