"""The fused AdamW step in Triton.

In one pass it clips the gradient, updates the weights, clears the gradient and rounds the new
weights to the model's dtype.
"""

import triton
import triton.language as tl
from torch import Tensor

from areno_kernels.gpu.launch import blocks, launch

_BLOCK = 1024


@triton.jit
def _adamw(
    param, grad, exp_avg, exp_avg_sq, rounded, size, grad_scale, new1, new2, unbias, eps, keep,
    rate, BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    g = tl.load(grad + at, inside, 0) * grad_scale
    m, s = tl.load(exp_avg + at, inside, 0), tl.load(exp_avg_sq + at, inside, 0)
    m += (g - m) * new1
    s += (g * g - s) * new2
    updated = tl.load(param + at, inside, 0) * keep - rate * m / (tl.sqrt(s) * unbias + eps)
    tl.store(param + at, updated, inside)
    tl.store(exp_avg + at, m, inside)
    tl.store(exp_avg_sq + at, s, inside)
    tl.store(grad + at, 0.0, inside)
    if rounded is not None:
        tl.store(rounded + at, updated, inside)


def adamw(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    rounded: Tensor | None = None,
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    grad_scale: float,
) -> None:
    unbias, rate = (1 - betas[1] ** step) ** -0.5, lr / (1 - betas[0] ** step)
    factors = grad_scale, 1 - betas[0], 1 - betas[1], unbias, eps, 1 - lr * weight_decay, rate
    tensors, size = (param, grad, exp_avg, exp_avg_sq, rounded), param.numel()
    launch(_adamw, (blocks(size, _BLOCK),), *tensors, size, *map(float, factors), BLOCK=_BLOCK)
