"""From logits to tokens, each row under its own settings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from areno import ops
from areno.errors import ArenoError
from areno.sequences import Kept, SamplingParams

# A larger kept set is recorded by its size alone, which bounds the memory of a rollout.
MAX_KEPT_IDS = 128


@dataclass(frozen=True)
class Odds:
    """The model's own log-probs, before any sampling setting: a token's, and its top rivals'."""

    logprob: float
    top: list[tuple[int, float]]

    @classmethod
    def of(cls, logprobs: Tensor, token: int, count: int) -> "Odds":
        values, ids = logprobs.topk(min(count, len(logprobs)))
        return cls(float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))


def allowed_set(logits: Tensor) -> Kept:
    allowed = logits > -torch.inf
    if allowed.count_nonzero() <= MAX_KEPT_IDS:
        return tuple(allowed.nonzero()[:, 0].tolist())
    return numpy.packbits(allowed.cpu().numpy()).tobytes()


def sample(
    logits: Tensor, params: Sequence[SamplingParams], uniforms: Sequence[float]
) -> list[tuple[int, float, Kept | None]]:
    """Each row's token, its log-prob and the kept set. Overwrites `logits` [rows, vocab]."""
    kept = [
        _truncate(row, settings) if settings.truncates else None
        for row, settings in zip(logits, params, strict=True)
    ]
    temperature = logits.new_tensor([settings.logprob_temperature for settings in params])
    uniform = logits.new_tensor(uniforms, dtype=torch.float64)
    tokens, logprobs = ops.sample(logits, temperature, uniform)
    if greedy := [row for row, settings in enumerate(params) if settings.is_greedy]:
        rows = logits[greedy]
        tokens[greedy] = rows.argmax(-1)
        logprobs[greedy] = ops.token_logprobs(rows, temperature[greedy], tokens[greedy])
    if not logprobs.isfinite().all():
        raise ArenoError(
            "The model's logits are not finite. If training led here, lower the learning rate."
        )
    return list(zip(tokens.tolist(), logprobs.tolist(), kept, strict=True))


def _truncate(logits: Tensor, params: SamplingParams) -> Kept:
    """Top-k, then top-p among those. Sets the rest of `logits` [vocab] to minus infinity."""
    vocab = len(logits)
    if params.top_k > 0:
        top, ids = logits.topk(min(params.top_k, vocab))
        mass = (top / params.temperature).softmax(0).cumsum(0)
    else:
        # The nucleus is nearly always a sliver of the vocabulary: avoid sorting the rest.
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
    logits.fill_(-torch.inf)[ids] = top
    return tuple(ids.tolist()) if len(ids) <= MAX_KEPT_IDS else len(ids)
