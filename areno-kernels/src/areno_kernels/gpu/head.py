"""Triton kernels that compute the LM head.

Logits stay in fp32 from the matrix product on, in both the sampler and the trainer. When only
log-probs are needed, the logits are never written to GPU memory. Where Triton cannot use tensor
cores, cuBLAS computes them a chunk of rows at a time, and the same kernels read that chunk.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno_kernels.gpu.chips import uses_tensor_cores
from areno_kernels.gpu.launch import blocks, launch
from areno_kernels.gpu.linear import add_product, fp32_product
from areno_kernels.gpu.tiles import matrix_tile, soft_capped, through_cap
from areno_kernels.gradients import gradient_buffer

_COLS = 128
# The backward pass holds this many of the logits' gradients at a time: 256 MiB in bf16.
_GRADS_AT_ONCE = 1 << 27
_ROWS_AT_ONCE = 4096  # each row holds four sums for every _COLS tokens of the vocabulary


def _over_tiles(kernel: Any, x: Tensor, weight: Tensor, cap: float | None, *others: Any) -> None:
    is_fused, vocab = uses_tensor_cores(x), len(weight)
    rows, warps = (128, 8) if is_fused and len(x) > 32 else (16, 4)
    launch(
        kernel,
        (blocks(len(x), rows), blocks(vocab, _COLS)),
        *((x, weight) if is_fused else (fp32_product(x, weight.T), None)),
        *(len(x), vocab, x.shape[1], cap and float(cap), *others),
        ROWS=rows, COLS=_COLS, DEPTH=64, num_warps=warps, num_stages=3,
    )  # fmt: skip


def _chunk_rows(x: Tensor, vocab: int) -> int:
    """Returns how many rows may have their logits, or their gradients, in memory at a time."""
    values = _GRADS_AT_ONCE if uses_tensor_cores(x) else _GRADS_AT_ONCE // 3
    return max(1, values // vocab // 128) * 128


@triton.jit
def _logits_tile(
    x, weight, count, vocab, hidden, cap,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Returns a tile of the logits, and its rows and columns. With no `weight`, `x` holds them."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)
    is_row, is_col = rows < count, cols < vocab
    if weight is None:
        logits = tl.load(x + rows[:, None] * vocab + cols, is_row[:, None] & is_col, 0)
    else:
        logits = matrix_tile(x, rows, is_row, weight, cols, is_col, hidden, hidden, 1, DEPTH)
    return soft_capped(logits, cap), rows[:, None], cols[None, :]


@triton.jit(do_not_specialize=["count"])
def _logits(
    x, weight, count, vocab, hidden, cap, out,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    logits, rows, cols = _logits_tile(x, weight, count, vocab, hidden, cap, ROWS, COLS, DEPTH)
    tl.store(out + rows * vocab + cols, logits, (rows < count) & (cols < vocab))


@triton.jit(do_not_specialize=["count"])
def _sums(
    x, weight, count, vocab, hidden, cap, temperature, tokens, sums,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Writes four statistics of each tile of the vocabulary to `sums` [rows, tiles, 4].

    They are the top score, the sum of exp(score - top), the sum of exp(score - top) * (score -
    top), and the score of the row's token (0 if the token is in another tile).
    """
    logits, rows, cols = _logits_tile(x, weight, count, vocab, hidden, cap, ROWS, COLS, DEPTH)
    is_row = rows < count
    scores = logits / tl.load(temperature + rows, is_row, 1)
    top = tl.max(tl.where(cols < vocab, scores, float("-inf")), 1)[:, None]
    weights = tl.exp(tl.where(cols < vocab, scores - top, float("-inf")))
    chosen = tl.where(cols == tl.load(tokens + rows, is_row, 0), scores, 0)
    sums += (rows * tl.num_programs(1) + tl.program_id(1)) * 4
    tl.store(sums, top, is_row)
    tl.store(sums + 1, tl.sum(weights, 1)[:, None], is_row)
    tl.store(sums + 2, tl.sum(weights * (scores - top), 1)[:, None], is_row)
    tl.store(sums + 3, tl.sum(chosen, 1)[:, None], is_row)


@triton.jit(do_not_specialize=["count"])
def _d_logits(
    x, weight, count, vocab, hidden, cap, tokens, facts, out,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Writes one tile of the logits' gradient to `out`.

    `facts` [rows, 5] holds each row's temperature, log-sum-exp and entropy, and the gradients of
    its log-prob and of its entropy.
    """
    logits, rows, cols = _logits_tile(x, weight, count, vocab, hidden, cap, ROWS, COLS, DEPTH)
    is_row, facts = rows < count, facts + rows * 5
    temperature = tl.load(facts, is_row, 1)
    logprobs = tl.minimum(logits / temperature - tl.load(facts + 1, is_row, 0), 0)
    entropy, d_logprob = tl.load(facts + 2, is_row, 0), tl.load(facts + 3, is_row, 0)
    grads = -tl.exp(logprobs) * (d_logprob + tl.load(facts + 4, is_row, 0) * (logprobs + entropy))
    grads += tl.where(cols == tl.load(tokens + rows, is_row, 0), d_logprob, 0)
    grads = through_cap(grads, logits, cap)
    tl.store(out + rows * vocab + cols, grads / temperature, is_row & (cols < vocab))


def _through_product(ctx: Any, grads: Tensor, x: Tensor, buffer: Tensor | None) -> Tensor:
    """Adds the weight's gradient to `buffer`, and returns the gradient of `x`.

    `grads` is the gradient of the logits.
    """
    if buffer is not None:
        add_product(buffer, grads.T, x)
    return grads @ ctx.weight


def _buffers(ctx: Any) -> tuple[Tensor | None, Tensor | None]:
    return gradient_buffer(ctx.weight) if ctx.needs_input_grad[1] else (None, None)


class _TritonHeadLogitsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, cap: float | None) -> Tensor:
        if uses_tensor_cores(x):
            logits = x.new_empty(len(x), len(weight), dtype=torch.float32)
            _over_tiles(_logits, x, weight, cap, logits)
        else:
            logits = fp32_product(x, weight.T)
            logits = logits.div_(cap).tanh_().mul_(cap) if cap else logits
        ctx.weight, ctx.cap = weight, cap
        ctx.save_for_backward(x, logits if cap else None)
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, logits), (buffer, d_weight) = ctx.saved_tensors, _buffers(ctx)
        grad = grad * (1 - (logits / ctx.cap).square()) if ctx.cap else grad
        return _through_product(ctx, grad.to(x.dtype), x, buffer), d_weight, None


class _TritonHeadLogprobsFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, cap: float | None, temperature: Tensor, tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        found, size = [], _ROWS_AT_ONCE if uses_tensor_cores(x) else _chunk_rows(x, len(weight))
        for rows, *others in zip(*(t.split(size) for t in (x, temperature, tokens)), strict=True):
            sums = temperature.new_empty(len(rows), blocks(len(weight), _COLS), 4)
            _over_tiles(_sums, rows, weight, cap, *others, sums)
            tops, masses, moments, chosen = sums.unbind(2)
            below = tops - (top := tops.amax(1, keepdim=True))
            mass = (masses * below.exp()).sum(1)
            entropy = mass.log() - ((moments + masses * below) * below.exp()).sum(1) / mass
            lse = top[:, 0] + mass.log()
            found.append(torch.stack([chosen.sum(1) - top[:, 0] - mass.log(), lse, entropy]))
        logprobs, lse, entropy = torch.cat(found, dim=1)
        ctx.weight, ctx.cap = weight, cap
        ctx.save_for_backward(x, tokens, temperature, lse, entropy)
        return logprobs.clone(), entropy.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, tokens, *known), (buffer, d_weight) = ctx.saved_tensors, _buffers(ctx)
        facts, vocab, parts = torch.stack([*known, *grads], dim=1), len(ctx.weight), []
        size = _chunk_rows(x, vocab)
        for rows, *others in zip(*(t.split(size) for t in (x, tokens, facts)), strict=True):
            d_logits = x.new_empty(len(rows), vocab)
            _over_tiles(_d_logits, rows, ctx.weight, ctx.cap, *others, d_logits)
            parts.append(_through_product(ctx, d_logits, rows, buffer))
        return torch.cat(parts), d_weight, None, None, None


def head_logits(x: Tensor, weight: Tensor, cap: float | None) -> Tensor:
    return _TritonHeadLogitsFunction.apply(x.contiguous(), weight.contiguous(), cap)


def head_logprobs(
    x: Tensor, weight: Tensor, cap: float | None, temperature: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    settings = cap, temperature.float().contiguous(), tokens.contiguous()
    return _TritonHeadLogprobsFunction.apply(x.contiguous(), weight.contiguous(), *settings)
