"""These Triton kernels compute attention over a forest or the cache, for training and prefill.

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
from areno_kernels.gpu.launch import launch, padded
from areno_kernels.gpu.optional import fall_back
from areno_kernels.gpu.tables import Tables
from areno_kernels.gpu.tiles import (
    LN_2,
    LOG2_E,
    LOWEST,
    NO_WINDOW,
    absorb,
    load_rows,
    product,
    store_rows,
)

# These tables map a head's size in bytes to (queries, keys, warps, stages). Every tile fits in the
# 99 KB of shared memory of the smallest chips.
_FORWARD = {256: (128, 64, 8, 2), 512: (64, 32, 4, 2), 1024: (32, 16, 4, 1), 2048: (16, 16, 8, 1)}
_BACKWARD = {256: (64, 64, 8, 1), 512: (32, 32, 8, 1), 1024: (16, 16, 8, 1)}
_SIZES = ["kv_heads", "group", "window"]


def _tile(table: dict[int, tuple[int, int, int, int]], q: Tensor) -> dict[str, int]:
    width = padded(q.shape[2], 16)
    sizes = table[max(256, width * q.itemsize)]
    names = "QUERIES", "KEYS", "num_warps", "num_stages"
    return {"DIM": q.shape[2], "WIDTH": width, **dict(zip(names, sizes, strict=True))}


@triton.jit
def _queries(blocks, ahead, kv_heads, group, window, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """Returns this block's rows of [tokens * heads, ...], the range of depths that each row sees,
    and the range of keys that the block reads."""
    # Start from the last blocks, which are the longest, so that none runs alone at the end.
    block = blocks + 5 * (tl.num_programs(0) - 1 - tl.program_id(0))
    start, count, keys = tl.load(block), tl.load(block + 1), tl.load(block + 3)
    own = tl.load(block + 4) + tl.arange(0, QUERIES)
    is_real = own < count * group
    tokens = tl.minimum(own // group, count - 1)
    rows = ((start + tokens) * kv_heads + tl.program_id(1)) * group + own % group
    last = keys - count + tokens
    first = tl.maximum(last + 1 - window, 0)
    if ahead is not None:
        last = tl.minimum(last + tl.load(ahead + start + tokens).to(tl.int32), keys - 1)
    begin, end = tl.min(first, 0) // KEYS * KEYS, tl.max(last, 0) + 1
    return rows, is_real, first[:, None], last[:, None], tl.load(block + 2), begin, end


@triton.jit(do_not_specialize=_SIZES)
def _forward(
    q, k, v, out, lse, blocks, slots, ahead, kv_heads, group, window, scale,
    DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    rows, is_real, first, last, first_key, begin, end = _queries(
        blocks, ahead, kv_heads, group, window, QUERIES, KEYS
    )
    queries = load_rows(q, rows, is_real, DIM, WIDTH)
    top, mass = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, WIDTH), tl.float32)
    for done in range(begin, end, KEYS):
        depths = done + tl.arange(0, KEYS)
        places = tl.load(slots + first_key + depths, depths < end, 0).to(tl.int64)
        places = places * kv_heads + tl.program_id(1)
        keys = load_rows(k, places, depths < end, DIM, WIDTH)
        values = load_rows(v, places, depths < end, DIM, WIDTH)
        is_seen = (depths[None, :] >= first) & (depths[None, :] <= last)
        top, mass, mixed = absorb(queries, keys, values, is_seen, scale, top, mass, mixed)
    store_rows(out, rows, is_real, mixed / mass[:, None], DIM, WIDTH)
    tl.store(lse + rows, top + tl.log2(mass), is_real)


@triton.jit(do_not_specialize=_SIZES)
def _backward_queries(
    q, k, v, out, lse, d_out, means, dq, blocks, slots, ahead, kv_heads, group, window, scale,
    DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    rows, is_real, first, last, first_key, begin, end = _queries(
        blocks, ahead, kv_heads, group, window, QUERIES, KEYS
    )
    queries = load_rows(q, rows, is_real, DIM, WIDTH)
    grads = load_rows(d_out, rows, is_real, DIM, WIDTH)
    mean = tl.sum(load_rows(out, rows, is_real, DIM, WIDTH).to(tl.float32) * grads, 1)
    tl.store(means + rows, mean, is_real)
    norm = tl.load(lse + rows, is_real, 0)
    total = tl.zeros((QUERIES, WIDTH), tl.float32)
    for done in range(begin, end, KEYS):
        depths = done + tl.arange(0, KEYS)
        places = tl.load(slots + first_key + depths, depths < end, 0) * kv_heads + tl.program_id(1)
        keys = load_rows(k, places, depths < end, DIM, WIDTH)
        values = load_rows(v, places, depths < end, DIM, WIDTH)
        is_seen = (depths[None, :] >= first) & (depths[None, :] <= last)
        scores = product(queries, tl.trans(keys), None) * scale - norm[:, None]
        probs = tl.exp2(tl.where(is_seen, scores, float("-inf")))
        d_scores = probs * (product(grads, tl.trans(values), None) - mean[:, None])
        total = product(d_scores.to(keys.dtype), keys, total)
    store_rows(dq, rows, is_real, total * (scale * LN_2), DIM, WIDTH)


@triton.jit(do_not_specialize=[*_SIZES, "past"])
def _backward_keys(
    q, k, v, lse, d_out, means, dk, dv, blocks, depths, past, ahead, kv_heads, group, window, scale,
    DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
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
    key_depths = key_depths[:, None]
    d_keys, d_values = tl.zeros((KEYS, WIDTH), tl.float32), tl.zeros((KEYS, WIDTH), tl.float32)
    if ahead is not None:
        begin = start
    for done in range(tl.maximum(begin, 0) * group, reach * group, QUERIES):
        packed = done + tl.arange(0, QUERIES)
        is_real, tokens = packed < reach * group, packed // group
        rows = (tokens * kv_heads + tl.program_id(1)) * group + packed % group
        back = tl.load(depths + tokens, is_real, 0)[None, :] - key_depths  # [keys, queries]
        is_seen = (back < window) & is_real[None, :] & is_key[:, None]
        if ahead is not None:
            back += tl.load(ahead + tokens, is_real, 0).to(tl.int32)[None, :]
        queries = load_rows(q, rows, is_real, DIM, WIDTH)
        grads = load_rows(d_out, rows, is_real, DIM, WIDTH)
        scores = product(keys, tl.trans(queries), None) * scale
        scores -= tl.load(lse + rows, is_real, 0)[None, :]
        probs = tl.exp2(tl.where(is_seen & (back >= 0), scores, float("-inf")))
        d_values = product(probs.to(grads.dtype), grads, d_values)
        d_probs = product(values, tl.trans(grads), None)
        d_scores = probs * (d_probs - tl.load(means + rows, is_real, 0)[None, :])
        d_keys = product(d_scores.to(queries.dtype), queries, d_keys)
    store_rows(dk, places, is_key, d_keys * (scale * LN_2), DIM, WIDTH)
    store_rows(dv, places, is_key, d_values, DIM, WIDTH)


class _TritonAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, tables: Tables, settings: tuple[Any, ...]
    ) -> Tensor:
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        tile = _tile(_FORWARD, q)
        blocks = tables.query_blocks(q.shape[1] // k.shape[1], tile["QUERIES"])
        tensors = q, k, v, out, lse
        launch(
            _forward, (len(blocks), k.shape[1]), *tensors, blocks, tables.slots, *settings, **tile
        )
        ctx.save_for_backward(*tensors)
        ctx.tables, ctx.settings = tables, settings
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        tables, tile, d_out = ctx.tables, _tile(_BACKWARD, q), d_out.contiguous()
        assert len(k) == tables.past + len(q), "the paged cache has no gradient"
        dq, dk, dv, means = map(torch.empty_like, (q, k, v, lse))
        blocks = tables.query_blocks(q.shape[1] // k.shape[1], tile["QUERIES"])
        tensors = [q, k, v, out, lse, d_out, means, dq, blocks, tables.slots]
        launch(_backward_queries, (len(blocks), k.shape[1]), *tensors, *ctx.settings, **tile)
        blocks = tables.key_blocks(tile["KEYS"])
        tensors = [q, k, v, lse, d_out, means, dk, dv, blocks, tables.depths, tables.past]
        launch(_backward_keys, (len(blocks), k.shape[1]), *tensors, *ctx.settings, **tile)
        return dq, dk, dv, None, None


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visibility: Visibility,
    scale: float,
    window: int | None = None,
    ahead: Tensor | None = None,
) -> Tensor:
    if q.requires_grad and padded(q.shape[2]) * q.itemsize > max(_BACKWARD):
        fall_back("Training's attention", "our kernel", "its heads are too wide", "plain PyTorch")
        return op.reference(q, k, v, visibility, scale, window, ahead)
    kv_heads, tables = k.shape[1], Tables.of(visibility, q.device)
    settings = ahead, kv_heads, q.shape[1] // kv_heads, window or NO_WINDOW, scale * LOG2_E
    return _TritonAttentionFunction.apply(
        q.contiguous(), k.contiguous(), v.contiguous(), tables, settings
    )
