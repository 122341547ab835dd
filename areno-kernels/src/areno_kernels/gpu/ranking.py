"""A Triton kernel that finds the tokens that top-k or top-p keeps, and sorts nothing.

It searches for the least logit that is kept, four bits at a time. Each pass over the row weighs the
tokens at or above 16 pivots.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno_kernels.gpu.launch import launch

_BLOCK = 2048


@triton.jit
def _weighed(logits, cols, vocab, top, temperature):
    """Returns integer keys that are ordered as the logits are, and each token's weight."""
    values = tl.load(logits + cols, cols < vocab, float("-inf"))
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    if temperature is None:
        weights = (cols < vocab).to(tl.float32)
    else:
        weights = tl.exp((values - top) / tl.load(temperature + tl.program_id(0)))
    return keys, weights


@triton.jit
def _top_mask(logits, goals, tops, temperature, mask, vocab, BLOCK: tl.constexpr):
    row, steps = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits, mask, goal, top = logits + row * vocab, mask + row * vocab, tl.load(goals + row), 0.0
    if temperature is not None:
        top = tl.load(tops + row)
    # The tokens from `least` up reach the goal. Those above it weigh `above`, and do not.
    least, above = tl.full((), -(1 << 31), tl.int32), tl.zeros((), tl.float32)
    for digit in range(8):
        pivots = least + (tl.arange(0, 16) << (28 - 4 * digit))
        sums = tl.zeros((16, BLOCK), tl.float32)
        for done in range(0, vocab, BLOCK):
            keys, weights = _weighed(logits, done + steps, vocab, top, temperature)
            sums += tl.where(keys[None, :] >= pivots[:, None], weights[None, :], 0)
        reached = tl.sum(sums, 1)
        if temperature is not None:  # the first pivot is below every token, so it has their mass
            goal = tl.where(digit == 0, goal * tl.max(reached, 0), goal)
        least = tl.max(tl.where(reached >= goal, pivots, least), 0)
        above = tl.max(tl.where(reached < goal, reached, above), 0)
    ties = tl.zeros((), tl.int32)
    for done in range(0, vocab, BLOCK):
        keys, weights = _weighed(logits, done + steps, vocab, top, temperature)
        is_tied = (keys == least).to(tl.int32)
        before = above + (ties + tl.cumsum(is_tied, 0) - 1) * weights
        is_kept = (keys > least) | ((keys == least) & (before < goal))
        tl.store(mask + done + steps, is_kept, done + steps < vocab)
        ties += tl.sum(is_tied, 0)


def top_mask(logits: Tensor, goals: Tensor, temperature: Tensor | None = None) -> Tensor:
    logits = logits.float().contiguous()
    mask, tops = torch.empty_like(logits, dtype=torch.bool), None
    if temperature is not None:
        tops, temperature = logits.amax(1), temperature.float().contiguous()
    arguments = logits, goals.float().contiguous(), tops, temperature, mask, logits.shape[1]
    launch(_top_mask, (len(logits),), *arguments, BLOCK=_BLOCK, num_warps=16)
    return mask
