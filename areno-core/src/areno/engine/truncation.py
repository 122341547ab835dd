"""This module truncates logits to the top-k tokens, and then to the top-p among those."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.base.device import HOST, upload
from areno.batch.sequences import SamplingParams
from areno.ops.ranking import among_largest

# A larger kept set is recorded by its size alone, which bounds the memory of a rollout.
MAX_KEPT_IDS = 128
_SORTED_AT_ONCE = 64  # rows; sorting takes about 30 bytes a logit


def truncate(logits: Tensor, rows: Mapping[int, SamplingParams]) -> tuple[Tensor, Tensor]:
    """Sets the logits that top-k and top-p drop to minus infinity, in the given `rows`.

    Returns each row's best ids [rows, up to MAX_KEPT_IDS], and how many ids it keeps [rows].
    """
    if logits.device != HOST:
        every, width = list(rows.items()), min(MAX_KEPT_IDS, logits.shape[1])
        starts = range(0, len(every), _SORTED_AT_ONCE)
        parts = [_truncate_batch(logits, dict(every[at : at + _SORTED_AT_ONCE])) for at in starts]
        lists = [F.pad(ids, (0, width - ids.shape[1])) for ids, _ in parts]
        return torch.cat(lists), torch.cat([counts for _, counts in parts])
    best = torch.zeros(len(rows), MAX_KEPT_IDS, dtype=torch.int64)
    kept = [_truncate_row(logits[row], params) for row, params in rows.items()]
    for listed, ids in zip(best, kept, strict=True):
        listed[: len(ids)] = ids[:MAX_KEPT_IDS]
    return best, torch.tensor([*map(len, kept)])


def _truncate_row(logits: Tensor, params: SamplingParams) -> Tensor:
    """Truncates one row on the CPU, reading values as it goes so as to sort no more than needed."""
    vocab = len(logits)
    if params.top_k > 0:
        top, ids = logits.topk(min(params.top_k, vocab))
        mass = (top / params.temperature).softmax(0).cumsum(0)
    else:
        # The nucleus is nearly always a sliver of the vocabulary.
        probs, width = (logits / params.temperature).softmax(0), MAX_KEPT_IDS
        while True:
            top, ids = logits.topk(min(width, vocab))
            mass = probs[ids].cumsum(0)
            if width >= vocab or mass[-1] >= params.top_p:
                break
            width *= 16
    if params.top_p < 1:
        count = int((mass < params.top_p).sum()) + 1
        top, ids = top[:count], ids[:count]
    if len(ids) > MAX_KEPT_IDS:  # training will find this set again, from its size
        logits.masked_fill_(~among_largest(logits, len(ids), top[-1]), -torch.inf)
    else:
        logits.fill_(-torch.inf)[ids] = top
    return ids


def _truncate_batch(logits: Tensor, rows: Mapping[int, SamplingParams]) -> tuple[Tensor, Tensor]:
    """Truncates all of `rows` at once, without waiting for the device."""
    device, vocab = logits.device, logits.shape[1]
    widths = [min(p.top_k, vocab) if p.top_k > 0 else vocab for p in rows.values()]
    # Rounding may take the mass to 1 before the last token, so a top-p of 1 is given as more.
    settings = [(p.temperature, p.top_p if p.top_p < 1 else 2) for p in rows.values()]
    temperature, top_p = upload(settings, device, torch.float32).split(1, dim=1)
    places, top_k = upload([list(rows), widths], device)

    own = logits.index_select(0, places)
    top, ids = own.topk(max(widths))
    ranks = torch.arange(max(widths), device=device)
    mass = (
        (top / temperature).masked_fill_(ranks >= top_k[:, None], -torch.inf).softmax(1).cumsum(1)
    )
    counts = torch.minimum((mass < top_p).sum(1) + 1, top_k)
    top.masked_fill_(ranks >= counts[:, None], -torch.inf)
    logits.index_copy_(0, places, own.fill_(-torch.inf).scatter_(1, ids, top))
    return ids[:, :MAX_KEPT_IDS].clone(), counts
