"""Runs the fused AdamW step on a CPU."""

import torch
from torch import Tensor

from areno_kernels.cpu.native import call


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
    tensors = param, grad, exp_avg, exp_avg_sq
    assert all(tensor.is_contiguous() and tensor.shape == param.shape for tensor in tensors)
    assert rounded is None or (rounded.is_contiguous() and rounded.dtype == torch.bfloat16)
    settings = step, lr, *betas, eps, weight_decay, grad_scale
    call("adamw", param.numel(), *tensors, rounded, *settings)
