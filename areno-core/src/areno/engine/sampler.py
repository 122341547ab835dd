"""The sampler draws a token for each row under its own settings. The host waits only once."""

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
    """These are the log-probs of a token and of the top tokens, before any sampling setting."""

    logprob: float
    top: list[tuple[int, float]]

    @classmethod
    def of(cls, logprobs: Tensor, token: int, count: int) -> "TopLogprobs":
        values, ids = logprobs.topk(min(count, len(logprobs)))
        return cls(float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))


@dataclass(frozen=True)
class SamplingMetadata:
    """Sampling metadata says how to sample one request's next token."""

    request_id: int
    weight_version: int
    params: SamplingParams
    uniform: float
    bias: Tensor | None = None  # [vocab], added to the logits
    is_masked: bool = False  # the bias rules tokens out
    top_logprobs: int | None = None
    routes: int = 0  # the number of latest tokens whose expert routes are wanted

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
    result: RolloutSequence | None = None  # the whole response, set only with its last token


class PendingOutputs:
    """This class keeps a pass's tokens on the device, while its outputs are copied to the host."""

    def __init__(
        self,
        model: Decoder,
        logits: Tensor,
        metadata: Sequence[SamplingMetadata],
        routes: Tensor | None = None,
    ) -> None:
        if model.tp.size > 1 and all(row.is_plain for row in metadata):
            found = _across_ranks(model, logits, metadata)
        else:
            found = _on_one_rank(model.whole_logits(logits), metadata)
        self.tokens, self._metadata = found["tokens"], metadata
        self._wait_for_copy = download(found if routes is None else found | {"routes": routes})

    def wait(self) -> list[SamplerOutput]:
        found, outputs = self._wait_for_copy(), []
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


def _on_one_rank(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> dict[str, Tensor]:
    def rows_where(chosen: Sequence[bool]) -> Tensor | None:
        return upload(numpy.flatnonzero(chosen), logits.device) if any(chosen) else None

    reported = rows_where([row.top_logprobs is not None for row in metadata])
    unbiased = None if reported is None else logits[reported].log_softmax(1)
    for index, row in enumerate(metadata):
        if row.bias is not None:
            logits[index] += upload(row.bias, logits.device)
    found = sample(logits, [row.params for row in metadata], [row.uniform for row in metadata])
    if (masked := rows_where([row.is_masked for row in metadata])) is not None:
        found["allowed"] = logits[masked] > -torch.inf
    if unbiased is not None:
        count = min(max(row.top_logprobs or 0 for row in metadata), logits.shape[1])
        found["raw_logprobs"] = unbiased.gather(1, found["tokens"][reported, None])[:, 0]
        found["top_logprobs"], found["top_ids"] = unbiased.topk(count)
    return found


def _across_ranks(
    model: Decoder, logits: Tensor, metadata: Sequence[SamplingMetadata]
) -> dict[str, Tensor]:
    """Samples from logits that are sharded by vocabulary. Each row's random number selects a rank
    by its probability mass, and then a token within that rank's shard."""
    tp, device = model.tp, logits.device
    temperature = upload([row.params.temperature for row in metadata], device, torch.float32)
    uniform = upload([row.uniform for row in metadata], device, torch.float64)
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
    """Samples from `logits` [rows, vocab], which it overwrites, and returns tensors for `read`."""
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
    """Returns each row's token, log-prob and kept set, from the tensors that `sample` made."""
    if not all(map(isfinite, logprobs := found["logprobs"].tolist())):
        raise ArenoError(
            "The model's logits are not finite. If training led here, lower the learning rate."
        )
    lists = zip(*(found[n].tolist() for n in ("best", "counts") if n in found), strict=True)
    sets = (tuple(best[:count]) if count <= MAX_KEPT_IDS else count for best, count in lists)
    kept = [next(sets) if settings.truncates else None for settings in params]
    return list(zip(found["tokens"].tolist(), logprobs, kept, strict=True))
