"""Samples tokens and computes log-probs, with no vocabulary-sized temporary."""

from typing import Any

import torch
from torch import Tensor

from areno_kernels.cpu.native import call


def sample(logits: Tensor, temperature: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    rows = len(logits)
    tokens, logprobs = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows)
    inputs = logits.contiguous(), temperature.float().contiguous(), uniform.double().contiguous()
    call("sample", *logits.shape, *inputs, tokens, logprobs)
    return tokens, logprobs


class _CpuTokenLogprobsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, temperature: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(logits, temperature, tokens)
        logprobs = logits.new_empty(len(logits))
        call("token_logprobs", *logits.shape, logits, temperature, tokens, logprobs)
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, *_ = saved = ctx.saved_tensors
        call("token_logprobs_backward", *logits.shape, *saved, grad.contiguous())
        # The kernel overwrote the logits, so make a second backward pass an error rather than a
        # wrong gradient.
        torch.autograd.graph.increment_version(logits)
        return logits.detach(), None, None


def token_logprobs(logits: Tensor, temperature: Tensor, tokens: Tensor) -> Tensor:
    return _CpuTokenLogprobsFunction.apply(
        logits.contiguous(), temperature.float().contiguous(), tokens.long().contiguous()
    )
