"""Triton kernels that sample by cumulative probability.

They first choose a block of the vocabulary, and then a token within that block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno_kernels.gpu.launch import blocks, launch, padded
from areno_kernels.gpu.tiles import LOWEST

_BLOCK = 2048


@triton.jit
def _scores(logits, temperature, block, vocab, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0).to(tl.int64), block * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(logits + row * vocab + cols, cols < vocab, float("-inf"))
    return own.to(tl.float32) / tl.load(temperature + row)


@triton.jit
def _weigh(logits, temperature, tops, masses, vocab, BLOCK: tl.constexpr):
    scores = _scores(logits, temperature, tl.program_id(1), vocab, BLOCK)
    top = tl.maximum(tl.max(scores, 0), LOWEST)
    at = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(tops + at, top)
    tl.store(masses + at, tl.sum(tl.exp(scores - top), 0))


@triton.jit
def _first_past(weights, goal):
    """Returns the first index where the running sum of `weights` passes `goal`, and the sum before
    that index. If rounding leaves none, the last index with a positive weight is used."""
    places, ends = tl.arange(0, weights.shape[0]), tl.cumsum(weights.to(tl.float64), 0)
    last = tl.max(tl.where(weights > 0, places, 0), 0)
    index = tl.min(tl.where((weights > 0) & (ends > goal), places, last), 0)
    return index, tl.sum(tl.where(places == index, ends - weights, 0), 0)


@triton.jit(do_not_specialize=["count"])
def _draw(
    logits, temperature, tops, masses, uniform, tokens, logprobs, vocab, count,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row, own = tl.program_id(0), tl.arange(0, BLOCKS)
    each = tl.load(tops + row * count + own, own < count, LOWEST)
    top = tl.max(each, 0)
    weights = tl.load(masses + row * count + own, own < count, 0) * tl.exp(each - top)
    total = tl.sum(weights.to(tl.float64), 0)
    goal = tl.load(uniform + row) * total
    block, before = _first_past(weights, goal)
    scores = _scores(logits, temperature, block, vocab, BLOCK) - top
    index, _ = _first_past(tl.exp(scores), goal - before)
    score = tl.sum(tl.where(tl.arange(0, BLOCK) == index, scores, 0), 0)
    tl.store(tokens + row, block * BLOCK + index)
    tl.store(logprobs + row, score - tl.log(total.to(tl.float32)))


def sample(logits: Tensor, temperature: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    (rows, vocab), temperature = logits.shape, temperature.float().contiguous()
    count, tokens = blocks(vocab, _BLOCK), logits.new_empty(rows, dtype=torch.int64)
    tops, masses = temperature.new_empty(rows, count), temperature.new_empty(rows, count)
    inputs, logprobs = (logits.contiguous(), temperature, tops, masses), temperature.new_empty(rows)
    launch(_weigh, (rows, count), *inputs, vocab, BLOCK=_BLOCK)
    others = uniform.double().contiguous(), tokens, logprobs, vocab, count
    launch(_draw, (rows,), *inputs, *others, BLOCK=_BLOCK, BLOCKS=padded(count, 2), num_warps=8)
    return tokens, logprobs
