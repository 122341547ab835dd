"""Triton kernels that compute attention for a decode step.

Several programs share a context (split-KV). A small batch splits every context, to keep the whole
GPU busy. A large batch splits only its long ones, so that none of them holds up the step.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.internal import PageTable
from areno_kernels.gpu.chips import attention_tile
from areno_kernels.gpu.launch import blocks, launch
from areno_kernels.gpu.tiles import LOG2_E, NO_WINDOW, absorb, load_rows, softmax_start, store_rows

_ENOUGH_PROGRAMS, _MOST_SPLITS = 512, 32
# Splits beyond those that occupy the GPU have this many keys. Spare ones cost time, so are few.
_LEAST_KEYS, _MOST_SPLITS_BY_LENGTH = 1024, 8


@triton.jit(
    do_not_specialize=["kv_heads", "group", "window", "fewest", "least_keys"],
    do_not_specialize_on_alignment=["lengths", "starts"],
)
def _attend(
    q, k, v, out, lse, sinks, lengths, starts, pages, kv_heads, group, window, fewest, least_keys,
    scale, cap, PAGE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr,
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
    count = length - first // KEYS * KEYS
    span = tl.maximum(tl.cdiv(count, splits), tl.minimum(tl.cdiv(count, fewest), least_keys))
    span = tl.cdiv(span, KEYS) * KEYS
    begin = first // KEYS * KEYS + split * span
    end = tl.minimum(begin + span, length)
    if split > 0 and begin >= end:
        if lse is not None:
            tl.store(lse + rows * splits + split, float("-inf"), is_real)
        return

    pages += tl.load(starts + token)
    queries = load_rows(q, rows, is_real, DIM, WIDTH)
    top, mass = softmax_start(sinks, head * group + own, own < tl.where(split == 0, group, 0))
    mixed = tl.zeros((QUERIES, WIDTH), tl.float32)
    for done in range(begin, end, KEYS):
        depths = done + tl.arange(0, KEYS)
        is_seen = (depths >= first) & (depths < end)
        slots = tl.load(pages + depths // PAGE, is_seen, 0) * PAGE + depths % PAGE
        keys = load_rows(k, slots * kv_heads + head, is_seen, DIM, WIDTH)
        values = load_rows(v, slots * kv_heads + head, is_seen, DIM, WIDTH)
        top, mass, mixed = absorb(
            queries, keys, values, is_seen[None, :], scale, cap, top, mass, mixed
        )
    mass = tl.maximum(mass, 1e-30)  # a row that only pads the batch has no keys
    store_rows(out, rows * splits + split, is_real, mixed / mass[:, None], DIM, WIDTH)
    if lse is not None:
        tl.store(lse + rows * splits + split, top + tl.log2(mass), is_real)


@triton.jit(do_not_specialize=["splits"])
def _join(parts, lse, out, splits, DIM: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr):
    own, cols = tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    rows = tl.program_id(0) * splits + own
    logs = tl.load(lse + rows, own < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    is_written = logs > float("-inf")
    mixed = tl.sum(load_rows(parts, rows, is_written, DIM, WIDTH) * weights[:, None], 0)
    tl.store(out + tl.program_id(0) * DIM + cols, mixed / tl.sum(weights, 0), cols < DIM)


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
    (tokens, heads, dim), kv_heads, out = q.shape, k.shape[1], q.new_empty(q.shape)
    group, tile = heads // kv_heads, attention_tile("decode", q)
    # The number of splits depends only on shapes, since a CUDA graph's grid cannot follow lengths.
    longest = min(window or NO_WINDOW, table.most_pages * table.page_size)
    wanted = blocks(_ENOUGH_PROGRAMS, tokens * kv_heads)
    fewest = min(_MOST_SPLITS, wanted, blocks(longest, tile["KEYS"]))
    splits = max(fewest, min(_MOST_SPLITS_BY_LENGTH, longest // _LEAST_KEYS))
    parts, lse = out, None
    if splits > 1:
        parts = q.new_empty(tokens * heads, splits, dim, dtype=torch.float32)
        lse = parts.new_empty(parts.shape[:2])
    launch(
        _attend,
        (tokens * kv_heads, splits, blocks(group, tile["QUERIES"])),
        *(q.contiguous(), k, v, parts, lse, sinks, table.lengths, table.starts, table.pages),
        *(kv_heads, group, window or NO_WINDOW, fewest, _LEAST_KEYS),
        *(scale * LOG2_E, cap * LOG2_E if cap else None),
        PAGE=table.page_size, **tile,
    )  # fmt: skip
    if splits > 1:
        sizes = {"DIM": dim, "WIDTH": tile["WIDTH"], "SPLITS": _MOST_SPLITS}
        launch(_join, (tokens * heads,), parts, lse, out, splits, **sizes)
    return out
