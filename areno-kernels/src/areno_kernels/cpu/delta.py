"""Runs the C++ scan, for the gated delta rule and for linear attention, which has no `beta`.

The backward pass recomputes the states, so only the inputs are saved.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from areno_kernels.cpu.native import call


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    return _CpuScanFunction.apply(*_contiguous(q, k, v, log_decay, beta, state))


def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    return delta_rule(q, k, v, log_decay, None, state)


def delta_step(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, slots: Tensor
) -> Tensor:
    assert states.is_contiguous()
    inputs, output = _contiguous(q, k, v, log_decay, beta), v.new_empty(v.shape)
    call("delta_rule", *_sizes(*inputs), *inputs, states, slots.contiguous(), q.shape[1], output)
    return output


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if each is None else each.contiguous() for each in tensors]


def _or_null(tensors: Iterable[Tensor | None]) -> list[Tensor | int]:
    return [0 if each is None else each for each in tensors]


def _sizes(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, *_: Any) -> list[int]:
    batch, heads, tokens, keys = q.shape
    return [batch * heads, tokens, keys, v.shape[3], log_decay.shape[3]]


class _CpuScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*inputs)
        output, last = torch.empty_like(inputs[2]), inputs[-1].clone()
        call("delta_rule", *_sizes(*inputs), *_or_null(inputs[:-1]), last, 0, 0, output)
        return output, last

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = [None if each is None else torch.zeros_like(each) for each in inputs[:-1]]
        grads.append(d_last.clone(memory_format=torch.contiguous_format))
        tensors = _or_null([*inputs, d_output.contiguous(), *grads])
        call("delta_rule_backward", *_sizes(*inputs), *tensors)
        return tuple(grads)
