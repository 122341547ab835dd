"""Triton kernels that compute attention for a decode step.

A small batch splits each context among several programs (split-KV), to keep the whole GPU busy.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.internal import PageTable
from areno_kernels.gpu.chips import attention_tile
from areno_kernels.gpu.launch import blocks, launch
from areno_kernels.gpu.tiles import LOG2_E, LOWEST, NO_WINDOW, absorb, load_rows, store_rows

_ENOUGH_PROGRAMS, _MOST_SPLITS = 512, 32


@triton.jit(
    do_not_specialize=["kv_heads", "group", "window"],
    do_not_specialize_on_alignment=["lengths", "starts"],
)
def _attend(
    q, k, v, out, lse, lengths, starts, pages, kv_heads, group, window, scale,
    PAGE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    """Attends over one split of a token's context.

    `out` is [tokens * heads, splits, DIM], and `lse` gets each split's log-sum-exp.
    """
    token, head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    split, splits = tl.program_id(1), tl.num_programs(1)
    own = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)
    rows, is_real = tl.program_id(0) * group + own, own < group
    length = tl.load(lengths + token).to(tl.int32)
    first = tl.maximum(length - window, 0)
    span = tl.cdiv(length - first // KEYS * KEYS, splits * KEYS) * KEYS
    begin = first // KEYS * KEYS + split * span
    end = tl.minimum(begin + span, length)
    pages += tl.load(starts + token)

    queries = load_rows(q, rows, is_real, DIM, WIDTH)
    top, mass = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, WIDTH), tl.float32)
    for done in range(begin, end, KEYS):
        depths = done + tl.arange(0, KEYS)
        is_seen = (depths >= first) & (depths < end)
        slots = tl.load(pages + depths // PAGE, is_seen, 0) * PAGE + depths % PAGE
        keys = load_rows(k, slots * kv_heads + head, is_seen, DIM, WIDTH)
        values = load_rows(v, slots * kv_heads + head, is_seen, DIM, WIDTH)
        top, mass, mixed = absorb(queries, keys, values, is_seen[None, :], scale, top, mass, mixed)
    mass = tl.maximum(mass, 1e-30)  # a split may have no keys
    store_rows(out, rows * splits + split, is_real, mixed / mass[:, None], DIM, WIDTH)
    if lse is not None:
        tl.store(lse + rows * splits + split, top + tl.log2(mass), is_real)


@triton.jit(do_not_specialize=["splits"])
def _join(parts, lse, out, splits, DIM: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr):
    own, cols = tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    rows = tl.program_id(0) * splits + own
    logs = tl.load(lse + rows, own < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    mixed = tl.sum(load_rows(parts, rows, own < splits, DIM, WIDTH) * weights[:, None], 0)
    tl.store(out + tl.program_id(0) * DIM + cols, mixed / tl.sum(weights, 0), cols < DIM)


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, table: PageTable, scale: float, window: int | None = None
) -> Tensor:
    assert k.is_contiguous() and v.is_contiguous()
    (tokens, heads, dim), kv_heads, out = q.shape, k.shape[1], q.new_empty(q.shape)
    group, tile = heads // kv_heads, attention_tile("decode", q)
    # The number of splits depends only on shapes, since a CUDA graph's grid cannot follow lengths.
    longest = min(window or NO_WINDOW, table.most_pages * table.page_size)
    wanted = blocks(_ENOUGH_PROGRAMS, tokens * kv_heads)
    splits = min(_MOST_SPLITS, wanted, blocks(longest, tile["KEYS"]))
    parts, lse = out, None
    if splits > 1:
        parts = q.new_empty(tokens * heads, splits, dim, dtype=torch.float32)
        lse = parts.new_empty(parts.shape[:2])
    launch(
        _attend,
        (tokens * kv_heads, splits, blocks(group, tile["QUERIES"])),
        *(q.contiguous(), k, v, parts, lse, table.lengths, table.starts, table.pages),
        *(kv_heads, group, window or NO_WINDOW, scale * LOG2_E),
        PAGE=table.page_size, **tile,
    )  # fmt: skip
    if splits > 1:
        sizes = {"DIM": dim, "WIDTH": tile["WIDTH"], "SPLITS": _MOST_SPLITS}
        launch(_join, (tokens * heads,), parts, lse, out, splits, **sizes)
    return out
