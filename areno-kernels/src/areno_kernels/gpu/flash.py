"""Chooses between flash-attn 2 and our own Triton attention.

flash-attn aligns its causal mask to the last key, as we do. Its window counts only the tokens
before the query, while ours counts the query too.
"""

from typing import Any

import torch
from torch import Tensor

from areno.internal import PageTable, Visibility
from areno_kernels.gpu import attention as native
from areno_kernels.gpu import chips, decode, optional
from areno_kernels.gpu.tables import Tables

_LARGEST_HEAD, _PAGE_UNIT = 256, 256
_OLDEST_CHIP = 80
_NO_SINKS = "it has no sinks"


def _chosen(op: str, name: str, backend: str, q: Tensor, obstacle: str | None) -> Any:
    """Returns flash-attn's function `name`, or None if `backend` or the inputs rule it out."""
    if backend == "native":
        return None
    function = optional.find(f"flash_attn:{name}")
    if isinstance(function, str):
        if backend == "flash" or function != optional.ABSENT:
            optional.fall_back(op, "flash-attn", function, "our kernel")
        return None
    if 0 < chips.chip_of(q.device) < _OLDEST_CHIP:
        obstacle = "it needs a GPU of Ampere or later"
    elif q.dtype not in (torch.bfloat16, torch.float16):
        obstacle = "it takes no fp32"
    elif q.shape[2] > _LARGEST_HEAD or q.shape[2] % 8:
        obstacle = f"its heads are a multiple of 8 up to {_LARGEST_HEAD}, and not {q.shape[2]}"
    if obstacle:
        optional.fall_back(op, "flash-attn", obstacle, "our kernel")
    return None if obstacle else function


def _options(scale: float, window: int | None, cap: float | None) -> dict[str, Any]:
    reach = (window - 1, 0) if window else (-1, -1)
    return {"softmax_scale": scale, "causal": True, "window_size": reach, "softcap": cap or 0.0}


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
    op, obstacle = "Training's attention", None if ahead is None else "an image sees both ways"
    obstacle = obstacle or (None if sinks is None else _NO_SINKS)
    if visibility.reads_cache:
        op, obstacle = "Prefill's attention", "it would need a copy of the cache"
    varlen = _chosen(op, "flash_attn_varlen_func", visibility.attn_backend, q, obstacle)
    # flash-attn sees each segment as a sequence, with its own copy of its ancestors' keys. Our
    # kernel copies nothing, so by default it takes every forest that shares a prefix.
    tables = Tables.of(visibility, q.device)
    shares = tables.key_offsets[-1] > len(k)
    if not varlen or (shares and visibility.attn_backend == "auto"):
        return native.attention(q, k, v, visibility, scale, window, ahead, cap, sinks)
    longest = int(tables.lengths.max()), int(tables.keys.max())
    if shares:  # the copies' gradients are summed in fp32
        k, v = (x.float().index_select(0, tables.slots).to(x.dtype) for x in (k, v))
    return varlen(q, k, v, *tables.offsets, *longest, **_options(scale, window, cap))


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
    size = table.page_size
    obstacle = f"it needs --kv-block-size {_PAGE_UNIT}" if size % _PAGE_UNIT else None
    obstacle = obstacle or (None if sinks is None else _NO_SINKS)
    paged = _chosen("Decode attention", "flash_attn_with_kvcache", table.attn_backend, q, obstacle)
    if not paged:
        return decode.paged_attention(q, k, v, table, scale, window, cap, sinks)
    if __name__ not in table.memo:
        # flash-attn takes a rectangular block table, so each row is padded with its last page.
        columns = torch.arange(table.most_pages, device=q.device)
        places = table.starts[:, None] + columns.minimum((table.lengths[:, None] - 1) // size)
        lists = {"block_table": table.pages[places].int(), "cache_seqlens": table.lengths.int()}
        table.memo[__name__] = lists
    pages = (store.unflatten(0, (-1, size)) for store in (k, v))
    return paged(q[:, None], *pages, **table.memo[__name__], **_options(scale, window, cap))[:, 0]
