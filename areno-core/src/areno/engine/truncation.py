"""Top-k and top-p truncation of logits, in that order."""

from collections.abc import Mapping

import torch
from torch import Tensor

from areno import ops
from areno.batch.sequences import SamplingParams
from areno.hardware.device import HOST, upload
from areno.ops.ranking import among_largest

# A larger kept set is recorded by its size alone, which bounds the memory of a rollout.
MAX_KEPT_IDS = 128


def truncate(logits: Tensor, rows: Mapping[int, SamplingParams]) -> tuple[Tensor, Tensor]:
    """Sets the logits that top-k and top-p drop to minus infinity, in the given `rows`.

    Returns each row's best ids [rows, up to MAX_KEPT_IDS], and how many ids it keeps [rows].
    """
    if logits.device != HOST:
        return _truncate_batch(logits, rows)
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
    places = upload([*rows], device)
    own, counts = logits.index_select(0, places), torch.full_like(places, vocab)

    def keep(goals: list[float], temperature: Tensor | None = None) -> None:
        kept = ops.top_mask(own, upload(goals, device, torch.float32), temperature)
        own.masked_fill_(~kept, -torch.inf)
        counts.clamp_(max=kept.sum(1))

    if any(each.top_k > 0 for each in rows.values()):
        keep([each.top_k if each.top_k > 0 else vocab for each in rows.values()])
    if any(each.top_p < 1 for each in rows.values()):
        temperature = upload([each.temperature for each in rows.values()], device, torch.float32)
        # Rounding may take the mass to 1 before the last token, so a top-p of 1 is given as more.
        # The least must not round to 0 in fp32.
        keep(
            [max(each.top_p, 1e-30) if each.top_p < 1 else 2 for each in rows.values()], temperature
        )
    logits.index_copy_(0, places, own)
    return own.topk(min(MAX_KEPT_IDS, vocab)).indices, counts
