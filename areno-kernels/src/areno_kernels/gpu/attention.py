"""Triton kernels that compute attention over a forest or the cache, for training and prefill.

Keys are taken in blocks by their depth (their index in a segment's context), and found through a
table of slots. A block of queries holds the heads that share a key/value head, so that each key is
read once for all of those heads.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.internal import Visibility
from areno.internal import attention as op
from areno_kernels.gpu.chips import attention_tile
from areno_kernels.gpu.launch import launch
from areno_kernels.gpu.optional import fall_back
from areno_kernels.gpu.tables import Tables
from areno_kernels.gpu.tiles import (
    LN_2,
    LOG2_E,
    NO_WINDOW,
    absorb,
    load_rows,
    product,
    product_in_steps,
    soft_capped,
    softmax_start,
    store_rows,
    through_cap,
)

_SIZES = ["kv_heads", "window"]
WHOLE_CONTEXT = tl.constexpr(NO_WINDOW)


@triton.jit
def _queries(blocks, ahead, kv_heads, window, GROUP: tl.constexpr, QUERIES: tl.constexpr):
    """Returns this block's rows of [tokens * heads, ...], the range of depths that each row sees,
    and where its segment starts in the table of slots."""
    # Start from the last blocks, which are the longest, so that none runs alone at the end.
    block = blocks + 5 * (tl.num_programs(0) - 1 - tl.program_id(0))
    start, count, keys = tl.load(block), tl.load(block + 1), tl.load(block + 3)
    own = tl.load(block + 4) + tl.arange(0, QUERIES)
    tokens = tl.minimum(own // GROUP, count - 1)
    rows = ((start + tokens) * kv_heads + tl.program_id(1)) * GROUP + own % GROUP
    last = keys - count + tokens
    first = tl.maximum(last + 1 - window, 0)
    if ahead is not None:
        last = tl.minimum(last + tl.load(ahead + start + tokens).to(tl.int32), keys - 1)
    return rows, own < count * GROUP, first, last, tl.load(block + 2)


@triton.jit
def _key_range(first, last, AT_EDGE: tl.constexpr, KEYS: tl.constexpr):
    """Returns the depths of the inner blocks of keys, which every query sees whole, or else of the
    blocks at the edges. Those lie on both sides of a gap, whose start and size come last."""
    begin, end = tl.min(first, 0) // KEYS * KEYS, tl.max(last, 0) + 1
    inner = tl.cdiv(tl.max(first, 0), KEYS) * KEYS
    size = tl.maximum((tl.min(last, 0) + 1) // KEYS * KEYS - inner, 0)
    if AT_EDGE:
        return begin, end - size, inner, size
    else:
        return inner, inner + size, inner, size


@triton.jit
def _key_block(
    slots, kv_heads, done, gap, size, first, last, AT_EDGE: tl.constexpr, KEYS: tl.constexpr
):
    """Returns the rows of the keys from the depth `done`, which of them are real, and which of
    them each query sees."""
    depths = done + tl.arange(0, KEYS)
    if AT_EDGE:
        depths += tl.where(done < gap, 0, size)
        is_key = depths <= tl.max(last, 0)
        is_seen = (depths[None, :] >= first[:, None]) & (depths[None, :] <= last[:, None])
    else:  # the compiler removes whatever these constant masks guard
        is_key, is_seen = tl.full((KEYS,), 1, tl.int1), tl.full((1, KEYS), 1, tl.int1)
    places = tl.load(slots + depths, is_key, 0).to(tl.int64) * kv_heads + tl.program_id(1)
    return places, is_key, is_seen


@triton.jit(do_not_specialize=_SIZES)
def _forward(
    q, k, v, out, lse, sinks, blocks, slots, ahead, kv_heads, window, scale, cap,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    rows, is_real, first, last, offset = _queries(blocks, ahead, kv_heads, window, GROUP, QUERIES)
    queries = load_rows(q, rows, is_real, DIM, WIDTH)
    top, mass = softmax_start(sinks, rows % (kv_heads * GROUP), is_real)
    mixed = tl.zeros((QUERIES, WIDTH), tl.float32)
    for at_edge in tl.static_range(2):
        begin, end, gap, size = _key_range(first, last, at_edge, KEYS)
        for done in range(begin, end, KEYS):
            places, is_key, is_seen = _key_block(
                slots + offset, kv_heads, done, gap, size, first, last, at_edge, KEYS
            )
            keys = load_rows(k, places, is_key, DIM, WIDTH)
            values = load_rows(v, places, is_key, DIM, WIDTH)
            top, mass, mixed = absorb(queries, keys, values, is_seen, scale, cap, top, mass, mixed)
    store_rows(out, rows, is_real, mixed / mass[:, None], DIM, WIDTH)
    tl.store(lse + rows, top + tl.log2(mass), is_real)


@triton.jit(do_not_specialize=_SIZES)
def _backward_queries(
    q, k, v, out, lse, d_out, means, dq, blocks, slots, ahead, kv_heads, window, scale, cap,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, IN_STEPS: tl.constexpr,
):  # fmt: skip
    rows, is_real, first, last, offset = _queries(blocks, ahead, kv_heads, window, GROUP, QUERIES)
    queries = load_rows(q, rows, is_real, DIM, WIDTH)
    grads = load_rows(d_out, rows, is_real, DIM, WIDTH)
    mean = tl.sum(load_rows(out, rows, is_real, DIM, WIDTH).to(tl.float32) * grads, 1)
    tl.store(means + rows, mean, is_real)
    norm = tl.load(lse + rows, is_real, 0)
    total = tl.zeros((QUERIES, WIDTH), tl.float32)
    for at_edge in tl.static_range(2):
        begin, end, gap, size = _key_range(first, last, at_edge, KEYS)
        for done in range(begin, end, KEYS):
            places, is_key, is_seen = _key_block(
                slots + offset, kv_heads, done, gap, size, first, last, at_edge, KEYS
            )
            keys = load_rows(k, places, is_key, DIM, WIDTH)
            values = load_rows(v, places, is_key, DIM, WIDTH)
            if IN_STEPS:
                scores = product_in_steps(q, rows, is_real, k, places, is_key, DIM)
                d_probs = product_in_steps(d_out, rows, is_real, v, places, is_key, DIM)
            else:
                scores = product(queries, tl.trans(keys), None)
                d_probs = product(grads, tl.trans(values), None)
            scores = soft_capped(scores * scale, cap)
            probs = tl.exp2(tl.where(is_seen, scores - norm[:, None], float("-inf")))
            d_scores = through_cap(probs * (d_probs - mean[:, None]), scores, cap)
            total = product(d_scores.to(keys.dtype), keys, total)
    store_rows(dq, rows, is_real, total * (scale * LN_2), DIM, WIDTH)


@triton.jit(do_not_specialize=[*_SIZES, "past"])
def _backward_keys(
    q, k, v, lse, d_out, means, dk, dv, blocks, depths, past, ahead, kv_heads, window, scale, cap,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, IN_STEPS: tl.constexpr,
):  # fmt: skip
    """Computes `dk` and `dv` for one block of keys.

    The block visits every query that may see it, so no two blocks write to the same place. The
    first `past` keys are a prefix that has no queries here, and count as tokens before 0.
    """
    block = blocks + 4 * tl.program_id(0)
    start, count, reach = tl.load(block), tl.load(block + 1), tl.load(block + 2)
    begin = start + tl.load(block + 3)
    own = begin + tl.arange(0, KEYS)
    is_key, places = own < start + count, (past + own) * kv_heads + tl.program_id(1)
    keys = load_rows(k, places, is_key, DIM, WIDTH)
    values = load_rows(v, places, is_key, DIM, WIDTH)
    key_depths = tl.where(own < 0, past + own, tl.load(depths + own, is_key & (own >= 0), 0))
    d_keys, d_values = tl.zeros((KEYS, WIDTH), tl.float32), tl.zeros((KEYS, WIDTH), tl.float32)
    # Without a window, the queries after the block's own tokens see all of it, and need no mask.
    after = tl.where(window < WHOLE_CONTEXT, reach, tl.minimum(begin + KEYS, start + count))
    if ahead is not None:
        begin = start
    first, end = tl.maximum(begin, 0) * GROUP, reach * GROUP
    inner = first + tl.cdiv(tl.maximum(after * GROUP - first, 0), QUERIES) * QUERIES
    for at_edge in tl.static_range(2):
        for done in range(first if at_edge else inner, inner if at_edge else end, QUERIES):
            packed = done + tl.arange(0, QUERIES)
            is_real, tokens = packed < end, packed // GROUP
            rows = (tokens * kv_heads + tl.program_id(1)) * GROUP + packed % GROUP
            # The queries past the end are zeros, and so are their gradients: they add nothing.
            queries = load_rows(q, rows, is_real, DIM, WIDTH)
            grads = load_rows(d_out, rows, is_real, DIM, WIDTH)
            if IN_STEPS:
                scores = product_in_steps(k, places, is_key, q, rows, is_real, DIM)
                d_probs = product_in_steps(v, places, is_key, d_out, rows, is_real, DIM)
            else:
                scores = product(keys, tl.trans(queries), None)  # [keys, queries]
                d_probs = product(values, tl.trans(grads), None)
            capped = soft_capped(scores * scale, cap)
            scores = capped - tl.load(lse + rows, is_real, 0)[None, :]
            if at_edge:
                back = tl.load(depths + tokens, is_real, 0)[None, :] - key_depths[:, None]
                is_seen = back < window
                if ahead is not None:
                    back += tl.load(ahead + tokens, is_real, 0).to(tl.int32)[None, :]
                scores = tl.where(is_seen & (back >= 0), scores, float("-inf"))
            probs = tl.exp2(scores)
            d_values = product(probs.to(grads.dtype), grads, d_values)
            d_scores = probs * (d_probs - tl.load(means + rows, is_real, 0)[None, :])
            d_keys = product(through_cap(d_scores, capped, cap).to(queries.dtype), queries, d_keys)
    store_rows(dk, places, is_key, d_keys * (scale * LN_2), DIM, WIDTH)
    store_rows(dv, places, is_key, d_values, DIM, WIDTH)


class _TritonAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        tables: Tables,
        settings: tuple[Any, ...],
    ) -> Tensor:
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        tile = attention_tile("forward", q)
        blocks = tables.query_blocks(q.shape[1] // k.shape[1], tile["QUERIES"])
        tensors = q, k, v, out, lse, sinks
        launch(
            _forward, (len(blocks), k.shape[1]), *tensors, blocks, tables.slots, *settings, **tile
        )
        ctx.save_for_backward(*tensors)
        ctx.tables, ctx.settings = tables, settings
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        tables, tile, d_out = ctx.tables, attention_tile("queries", q), d_out.contiguous()
        assert len(k) == tables.past + len(q), "the paged cache has no gradient"
        dq, dk, dv, means = map(torch.empty_like, (q, k, v, lse))
        blocks = tables.query_blocks(q.shape[1] // k.shape[1], tile["QUERIES"])
        tensors = [q, k, v, out, lse, d_out, means, dq, blocks, tables.slots]
        launch(_backward_queries, (len(blocks), k.shape[1]), *tensors, *ctx.settings, **tile)
        tile = attention_tile("keys", q)
        blocks = tables.key_blocks(tile["KEYS"])
        tensors = [q, k, v, lse, d_out, means, dk, dv, blocks, tables.depths, tables.past]
        launch(_backward_keys, (len(blocks), k.shape[1]), *tensors, *ctx.settings, **tile)
        d_sinks = None
        if ctx.needs_input_grad[3]:  # a sink takes its share of the softmax from the whole output
            d_sinks = -((sinks * LOG2_E - lse).exp2() * means).sum(0).to(sinks.dtype)
        return dq, dk, dv, d_sinks, None, None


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
    if q.requires_grad and not attention_tile("keys", q):
        fall_back("Training's attention", "our kernel", "its heads are too wide", "plain PyTorch")
        return op.reference(q, k, v, visibility, scale, window, ahead, cap, sinks)
    kv_heads, tables = k.shape[1], Tables.of(visibility, q.device)
    scales = scale * LOG2_E, cap * LOG2_E if cap else None
    settings = ahead, kv_heads, window or NO_WINDOW, *scales, q.shape[1] // kv_heads
    return _TritonAttentionFunction.apply(
        q.contiguous(), k.contiguous(), v.contiguous(), sinks, tables, settings
    )
