"""Runs the C++ kernel for the gated delta rule.

The backward pass recomputes the states, so only the inputs are saved.
"""

from typing import Any

import torch
from torch import Tensor

from areno_kernels.cpu.native import call


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    return _CpuDeltaRuleFunction.apply(*(x.contiguous() for x in (q, k, v, log_decay, beta, state)))


class _CpuDeltaRuleFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, log_decay, beta, state = inputs
        (batch, heads, tokens, keys), values = q.shape, v.shape[3]
        ctx.sizes = batch * heads, tokens, keys, values, log_decay.shape[3]
        ctx.save_for_backward(*inputs)
        output, last = torch.empty_like(v), state.clone()
        call("delta_rule", *ctx.sizes, q, k, v, log_decay, beta, last, output)
        return output, last

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_last: Tensor) -> tuple[Tensor, ...]:
        inputs = ctx.saved_tensors
        grads = (
            *map(torch.zeros_like, inputs[:-1]),
            d_last.clone(memory_format=torch.contiguous_format),
        )
        call("delta_rule_backward", *ctx.sizes, *inputs, d_output.contiguous(), *grads)
        return grads
