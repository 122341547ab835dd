"""From logits to tokens, each row under its own settings. The host waits once, at the end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import isfinite

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from areno import ops
from areno.base.device import download, upload
from areno.base.errors import ArenoError
from areno.batch.sequences import Draw, Kept, RolloutSequence, SamplingParams
from areno.engine.truncation import MAX_KEPT_IDS, truncate
from areno.nn.decoder import Decoder


@dataclass(frozen=True)
class TopLogprobs:
    """The model's own log-probs, before any sampling setting: a token's, and its top rivals'."""

    logprob: float
    top: list[tuple[int, float]]

    @classmethod
    def of(cls, logprobs: Tensor, token: int, count: int) -> "TopLogprobs":
        values, ids = logprobs.topk(min(count, len(logprobs)))
        return cls(float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))


@dataclass(frozen=True)
class SamplingMetadata:
    """How one request's next token is to be drawn."""

    request_id: int
    weight_version: int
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


@dataclass(slots=True)
class SamplerOutput:
    """The sampler gives one of these for each token. The engine fills in the last two fields."""

    request_id: int
    token: int
    logprob: float
    draw: Draw
    top_logprobs: TopLogprobs | None = None
    cached_tokens: int = 0  # of the request's prompt
    result: RolloutSequence | None = None  # the whole response, with its last token


class PendingOutputs:
    """One pass's picks: on the device at once, and on their way to the host."""

    def __init__(
        self,
        model: Decoder,
        logits: Tensor,
        metadata_rows: Sequence[SamplingMetadata],
        routes: Tensor | None = None,
    ) -> None:
        if model.tp.size > 1 and all(metadata.is_plain for metadata in metadata_rows):
            found = _across_ranks(model, logits, metadata_rows)
        else:
            found = _on_one_rank(model.whole_logits(logits), metadata_rows)
        self.tokens, self._metadata = found["tokens"], metadata_rows
        self._arrival = download(found if routes is None else found | {"routes": routes})

    def wait(self) -> list[SamplerOutput]:
        found, outputs = self._arrival(), []
        drawn = read(found, [row.params for row in self._metadata])
        allowed, routes = (
            iter(found[n].numpy() if n in found else ()) for n in ("allowed", "routes")
        )
        columns = ("raw_logprobs", "top_ids", "top_logprobs")
        tops = zip(*(found[name].tolist() for name in columns if name in found), strict=True)
        for row, (token, logprob, kept) in zip(self._metadata, drawn, strict=True):
            top = None
            if row.top_logprobs is not None:
                raw, ids, values = next(tops)
                top = TopLogprobs(raw, list(zip(ids, values, strict=True))[: row.top_logprobs])
            draw = Draw(
                temperature=row.params.logprob_temperature,
                kept=_as_kept(next(allowed)) if row.is_masked else kept,
                routes=tuple(route.tobytes() for route in islice(routes, row.routes)),
                weight_version=row.weight_version,
                forced=row.bias is not None and int((row.bias > -torch.inf).sum()) == 1,
            )
            outputs.append(SamplerOutput(row.request_id, token, logprob, draw, top))
        return outputs


def _on_one_rank(logits: Tensor, metadata_rows: Sequence[SamplingMetadata]) -> dict[str, Tensor]:
    def rows_where(chosen: Sequence[bool]) -> Tensor | None:
        return upload(numpy.flatnonzero(chosen), logits.device) if any(chosen) else None

    reported = rows_where([metadata.top_logprobs is not None for metadata in metadata_rows])
    unbiased = None if reported is None else logits[reported].log_softmax(1)
    for row, metadata in enumerate(metadata_rows):
        if metadata.bias is not None:
            logits[row] += upload(metadata.bias, logits.device)
    found = sample(
        logits,
        [metadata.params for metadata in metadata_rows],
        [metadata.uniform for metadata in metadata_rows],
    )
    if (masked := rows_where([metadata.is_masked for metadata in metadata_rows])) is not None:
        found["allowed"] = logits[masked] > -torch.inf
    if unbiased is not None:
        count = min(max(metadata.top_logprobs or 0 for metadata in metadata_rows), logits.shape[1])
        found["raw_logprobs"] = unbiased.gather(1, found["tokens"][reported, None])[:, 0]
        found["top_logprobs"], found["top_ids"] = unbiased.topk(count)
    return found


def _across_ranks(
    model: Decoder, logits: Tensor, metadata_rows: Sequence[SamplingMetadata]
) -> dict[str, Tensor]:
    """Each row's random number picks a rank by its mass, then a token within that rank's part."""
    tp, device = model.tp, logits.device
    temperature = upload(
        [metadata.params.temperature for metadata in metadata_rows], device, torch.float32
    )
    uniform = upload([metadata.uniform for metadata in metadata_rows], device, torch.float64)
    log_masses = tp.stack((logits / temperature[:, None]).logsumexp(1)).double().log_softmax(0)
    masses = log_masses.exp()  # [ranks, rows]
    ends = masses.cumsum(0)
    within = (1 - (ends[tp.rank] - uniform) / masses[tp.rank]).nan_to_num().clamp(0, 1 - 1e-12)
    tokens, logprobs = ops.sample(logits, temperature, within)
    own = torch.stack([tokens + model.vocabulary.start, logprobs + log_masses[tp.rank]])
    chosen = tp.sum_(torch.where((ends[:-1] <= uniform).sum(0) == tp.rank, own, 0))
    return {"tokens": chosen[0].long(), "logprobs": chosen[1]}


def _as_kept(allowed: NDArray[numpy.bool_]) -> Kept:
    ids = numpy.flatnonzero(allowed)
    return tuple(ids.tolist()) if len(ids) <= MAX_KEPT_IDS else numpy.packbits(allowed).tobytes()


def sample(
    logits: Tensor, params: Sequence[SamplingParams], uniforms: Sequence[float]
) -> dict[str, Tensor]:
    """What `read` takes. Overwrites `logits` [rows, vocab]."""
    found, device = {}, logits.device
    if cut := {row: settings for row, settings in enumerate(params) if settings.truncates}:
        found["best"], found["counts"] = truncate(logits, cut)
    temperature = upload([each.logprob_temperature for each in params], device, torch.float32)
    greedy = [row for row, settings in enumerate(params) if settings.is_greedy]
    if len(greedy) == len(params):
        tokens = logits.argmax(1)
        return {"tokens": tokens, "logprobs": ops.token_logprobs(logits, temperature, tokens)}
    tokens, logprobs = ops.sample(logits, temperature, upload(uniforms, device, torch.float64))
    if greedy:
        rows = upload(greedy, device)
        own = logits.index_select(0, rows)
        tokens[rows] = best = own.argmax(-1)
        logprobs[rows] = ops.token_logprobs(own, temperature[rows], best)
    return found | {"tokens": tokens, "logprobs": logprobs}


def read(
    found: Mapping[str, Tensor], params: Sequence[SamplingParams]
) -> list[tuple[int, float, Kept | None]]:
    """Each row's token, its log-prob and the kept set."""
    if not all(map(isfinite, logprobs := found["logprobs"].tolist())):
        raise ArenoError(
            "The model's logits are not finite. If training led here, lower the learning rate."
        )
    lists = zip(*(found[n].tolist() for n in ("best", "counts") if n in found), strict=True)
    sets = (tuple(best[:count]) if count <= MAX_KEPT_IDS else count for best, count in lists)
    kept = [next(sets) if settings.truncates else None for settings in params]
    return list(zip(found["tokens"].tolist(), logprobs, kept, strict=True))
