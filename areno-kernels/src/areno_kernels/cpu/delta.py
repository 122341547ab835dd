"""Runs the C++ kernels of recurrent layers: the convolution, and the scan for the gated delta rule
and for linear attention, which has no `beta`.

The scan's backward pass recomputes the states, so only the inputs are saved.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from areno_kernels.cpu.buffers import empty
from areno_kernels.cpu.native import call


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    output, last = _CpuScanFunction.apply(*_by_token(q, k, v, log_decay, beta), state.contiguous())
    return output.transpose(1, 2), last


def delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    states: Tensor,
    slots: Tensor,
) -> Tensor:
    assert states.is_contiguous()
    inputs, output = _by_token(q, k, v, log_decay, beta), v.new_empty(v.shape)
    call("delta_rule", *_sizes(*inputs), *inputs, states, slots.contiguous(), output)
    return output


def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    return delta_rule(q, k, v, log_decay, None, state)


def linear_attention_step(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, states: Tensor, slots: Tensor
) -> Tensor:
    return delta_step(q, k, v, log_decay, None, states, slots)


def _by_token(*tensors: Tensor | None) -> list[Any]:
    """Returns each as [batch, tokens, heads, ...], which is how the layers have them in memory."""
    return [None if each is None else each.transpose(1, 2).contiguous() for each in tensors]


def _sizes(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, *_: Any) -> list[int]:
    return [*q.shape, v.shape[3], log_decay.shape[3]]


class _CpuScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*inputs)
        output, last = empty(*inputs[2].shape), inputs[-1].clone()
        call("delta_rule", *_sizes(*inputs), *inputs[:-1], last, None, output)
        return output, last

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = [None if each is None else torch.zeros_like(each) for each in inputs[:-1]]
        grads.append(d_last.clone(memory_format=torch.contiguous_format))
        call("delta_rule_backward", *_sizes(*inputs), *inputs, d_output.contiguous(), *grads)
        return tuple(grads)


def convolve(seen: Tensor, weight: Tensor) -> Tensor:
    return _CpuConvolutionFunction.apply(seen.contiguous(), weight.T.float().contiguous())


def convolve_step(x: Tensor, weight: Tensor, tails: Tensor, slots: Tensor) -> Tensor:
    assert tails.is_contiguous() and tails.dtype == x.dtype
    x, taps = x if x.stride(1) == 1 else x.contiguous(), weight.T.float().contiguous()
    output, stored = empty(*x.shape), (tails, slots.contiguous())
    call("convolve_step", *x.shape, len(taps), x, x.stride(0), taps, *stored, output)
    return output


def _convolve(seen: Tensor, taps: Tensor) -> Tensor:
    output = empty(len(seen), seen.shape[1] - len(taps) + 1, seen.shape[2])
    call("convolve", *output.shape, len(taps), seen, taps, output)
    return output


class _CpuConvolutionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, seen: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(seen if ctx.needs_input_grad[1] else None, taps)
        return _convolve(seen, taps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        seen, taps = ctx.saved_tensors
        padded = F.pad(grad, (0, 0, len(taps) - 1, len(taps) - 1)).contiguous()
        d_seen = _convolve(padded, taps.flip(0))
        if seen is None:
            return d_seen, None
        lagged = (seen[:, lag : lag + grad.shape[1]] for lag in range(len(taps)))
        return d_seen, torch.stack([(each * grad).sum((0, 1)) for each in lagged])
