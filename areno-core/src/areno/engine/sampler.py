"""From logits to tokens, each row under its own settings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from areno import ops
from areno.errors import ArenoError
from areno.nn.decoder import Decoder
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


@dataclass(frozen=True)
class Ask:
    """How one request's next token is to be drawn."""

    params: SamplingParams
    uniform: float
    bias: Tensor | None = None  # [vocab], added to the logits
    is_masked: bool = False  # the bias rules tokens out
    top_logprobs: int | None = None
    routes: int = 0  # how many of the latest tokens' are wanted

    @property
    def is_plain(self) -> bool:
        special = self.params.truncates or self.params.is_greedy
        return not special and self.bias is None and self.top_logprobs is None


@dataclass(frozen=True)
class Pick:
    token: int
    logprob: float
    kept: Kept | None = None
    odds: Odds | None = None
    routes: tuple[bytes, ...] = ()


def pick(model: Decoder, logits: Tensor, asks: Sequence[Ask]) -> list[Pick]:
    if model.tp.size > 1 and all(ask.is_plain for ask in asks):
        return _across_ranks(model, logits, asks)
    logits, own = model.whole_logits(logits), {}
    for row, ask in enumerate(asks):
        if ask.top_logprobs is not None:
            own[row] = logits[row].log_softmax(0)
        if ask.bias is not None:
            logits[row] += ask.bias.to(logits.device)
    drawn = sample(logits, [ask.params for ask in asks], [ask.uniform for ask in asks])
    return [
        Pick(
            token,
            logprob,
            _allowed_set(logits[row]) if ask.is_masked else kept,
            None if ask.top_logprobs is None else Odds.of(own[row], token, ask.top_logprobs),
        )
        for row, (ask, (token, logprob, kept)) in enumerate(zip(asks, drawn, strict=True))
    ]


def _across_ranks(model: Decoder, logits: Tensor, asks: Sequence[Ask]) -> list[Pick]:
    """Each row's random number picks a rank by its mass, then a token within that rank's part."""
    tp, temperature = model.tp, logits.new_tensor([ask.params.temperature for ask in asks])
    log_masses = tp.stack((logits / temperature[:, None]).logsumexp(1)).double().log_softmax(0)
    _check_finite(log_masses)
    masses = log_masses.exp()  # [ranks, rows]
    ends, uniform = masses.cumsum(0), masses.new_tensor([ask.uniform for ask in asks])
    within = (1 - (ends[tp.rank] - uniform) / masses[tp.rank]).nan_to_num().clamp(0, 1 - 1e-12)
    tokens, logprobs = ops.sample(logits, temperature, within)
    own = torch.stack([tokens + model.vocabulary.start, logprobs + log_masses[tp.rank]])
    chosen = tp.sum_(torch.where((ends[:-1] <= uniform).sum(0) == tp.rank, own, 0))
    return [Pick(int(token), logprob) for token, logprob in chosen.T.tolist()]


def _check_finite(logprobs: Tensor) -> None:
    if not logprobs.isfinite().all():
        raise ArenoError(
            "The model's logits are not finite. If training led here, lower the learning rate."
        )


def _allowed_set(logits: Tensor) -> Kept:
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
    _check_finite(logprobs)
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
