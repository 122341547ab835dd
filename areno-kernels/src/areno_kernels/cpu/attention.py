"""Runs the C++ attention kernels, over a forest or over the paged cache."""

import math
from typing import Any

import torch
from torch import Tensor

from areno.internal import PageTable, Visibility
from areno_kernels.cpu.buffers import empty
from areno_kernels.cpu.native import call

# The backward pass is split into parts, and each part has its own key and value gradients.
_MAX_PARTS = 16


def _layout(
    q: Tensor,
    k: Tensor,
    visibility: Visibility,
    scale: float,
    window: int | None,
    ahead: Tensor | None,
    cap: float | None,
) -> list[Tensor | float | None]:
    offsets = visibility.token_offsets
    sizes = q.shape[1], k.shape[1], q.shape[2], window or 0, ahead
    runs = visibility.run_offsets, visibility.runs
    return [offsets.numel() - 1, offsets, *runs, *sizes, scale, cap or 0.0]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, layout: list[Tensor | float | None]
) -> tuple[Tensor, Tensor]:
    out, lse = empty(*q.shape), q.new_empty(q.shape[:2])
    call("attention", *layout, sinks, q, k, v, out, lse)
    return out, lse


class _CpuAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        layout: list[Tensor | float | None],
    ) -> Tensor:
        out, lse = _attend(q, k, v, sinks, layout)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.layout = layout
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *saved, sinks = ctx.saved_tensors
        q, k, _, out, lse = saved
        # Use enough parts that the (part, head) tasks divide evenly among the threads.
        threads = torch.get_num_threads()
        parts = min(_MAX_PARTS, threads // math.gcd(threads, k.shape[1]))
        dq, (dk, dv) = empty(*q.shape), k.new_zeros(2, parts, *k.shape)
        grad = grad.contiguous()
        call("attention_backward", *ctx.layout, *saved, grad, parts, len(k), dq, dk, dv)
        dsinks = None if sinks is None else -((sinks - lse).exp() * (grad * out).sum(2)).sum(0)
        return dq, dk.sum(0), dv.sum(0), dsinks, None


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visibility: Visibility,
    scale: float,
    window: int | None = None,
    ahead: Tensor | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    assert k.shape == v.shape and k.shape[2] == q.shape[2] and q.shape[1] % k.shape[1] == 0
    inputs = (
        q.contiguous(),
        k.contiguous(),
        v.contiguous(),
        sinks,
        _layout(q, k, visibility, scale, window, ahead, cap),
    )
    return _CpuAttentionFunction.apply(*inputs) if torch.is_grad_enabled() else _attend(*inputs)[0]


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: PageTable,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    assert k.is_contiguous() and v.is_contiguous()
    out, (tokens, heads, dim) = empty(*q.shape), q.shape
    pages = table.lengths, table.starts, table.pages, table.page_size
    sizes = heads, k.shape[1], dim, window or 0
    scores = scale, cap or 0.0, sinks
    call("paged_attention", tokens, *pages, *sizes, *scores, q.contiguous(), k, v, out)
    return out
