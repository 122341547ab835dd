"""Token sampling, with each row's own settings and one device synchronization a pass."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from areno import ops
from areno.base.errors import Diverged
from areno.batch.sequences import Draw, Kept, SamplingParams
from areno.engine.truncation import MAX_KEPT_IDS, truncate
from areno.hardware.device import download, upload
from areno.nn.model import Model


class TopLogprobs(NamedTuple):
    """The log-probs of a token and of the top tokens, before any sampling setting."""

    logprob: float
    top: list[tuple[int, float]]

    @classmethod
    def of(cls, logprobs: Tensor, token: int, count: int) -> "TopLogprobs":
        values, ids = logprobs.topk(min(count, len(logprobs)))
        return cls(float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))


@dataclass(frozen=True)
class SamplingMetadata:
    """How to sample each row of a pass. Rare settings are in dicts, keyed by row."""

    temperatures: list[float]
    uniforms: list[float]
    weight_version: int = 0
    greedy: list[int] = field(default_factory=list)
    truncated: dict[int, SamplingParams] = field(default_factory=dict)
    biases: dict[int, Tensor] = field(default_factory=dict)  # each is [vocab], added to the logits
    masked: list[int] = field(default_factory=list)  # the rows whose bias rules tokens out
    top_logprobs: dict[int, int] = field(default_factory=dict)
    min_p: dict[int, float] = field(default_factory=dict)
    repeated: dict[int, tuple[float, list[int]]] = field(default_factory=dict)  # a penalty, and ids
    # If experts' routes are wanted, this has each row's number of latest tokens to report.
    routes: list[int] = field(default_factory=list)

    @property
    def is_plain(self) -> bool:
        reshaped = self.truncated or self.biases or self.min_p or self.repeated
        return not (self.greedy or reshaped or self.top_logprobs)


@dataclass(frozen=True)
class SamplerOutput:
    """The sampled tokens of one pass. Rare results are in dicts, keyed by row."""

    tokens: list[int]
    logprobs: list[float]
    draws: dict[int, Draw]  # for the rows that have more to record than their temperature
    top_logprobs: dict[int, TopLogprobs]
    prompt_logprobs: dict[int, list[TopLogprobs]] = field(default_factory=dict)  # by request id


class PendingOutput:
    """A pass's tokens on the device, while its output is being copied to the host."""

    def __init__(
        self,
        model: Model,
        logits: Tensor,
        metadata: SamplingMetadata,
        routes: Tensor | None = None,
    ) -> None:
        if model.tp.size > 1 and metadata.is_plain:
            found = _across_ranks(model, logits, metadata)
        else:
            found = sample(model.whole_logits(logits), metadata)
        self.tokens, self._metadata = found["tokens"], metadata
        self._wait_for_copy = download(found if routes is None else found | {"routes": routes})

    def wait(self) -> SamplerOutput:
        return read(self._wait_for_copy(), self._metadata)


def sample(logits: Tensor, metadata: SamplingMetadata) -> dict[str, Tensor]:
    """Samples from `logits` [rows, vocab], which it overwrites, and returns tensors for `read`."""
    found, device = {}, logits.device
    reported = upload([*metadata.top_logprobs], device) if metadata.top_logprobs else None
    unbiased = None if reported is None else logits[reported].log_softmax(1)
    for row, (penalty, ids) in metadata.repeated.items():
        seen = logits[row, places := upload(ids, device)]
        logits[row, places] = torch.where(seen > 0, seen / penalty, seen * penalty)
    for row, bias in metadata.biases.items():
        logits[row] += upload(bias, device)
    for row, share in metadata.min_p.items():
        least = logits[row].max() + metadata.temperatures[row] * math.log(share)
        logits[row].masked_fill_(logits[row] < least, -torch.inf)
    if metadata.truncated:
        found["best"], found["counts"] = truncate(logits, metadata.truncated)
    found["tokens"], found["logprobs"] = _draw(logits, metadata)
    if metadata.masked:
        found["allowed"] = logits[upload(metadata.masked, device)] > -torch.inf
    if unbiased is not None:
        count = min(max(metadata.top_logprobs.values()), logits.shape[1])
        found["raw_logprobs"] = unbiased.gather(1, found["tokens"][reported, None])[:, 0]
        found["top_logprobs"], found["top_ids"] = unbiased.topk(count)
    return found


def _draw(logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
    temperature, uniform = _columns(metadata, logits.device)
    if len(metadata.greedy) == len(logits):
        tokens = logits.argmax(1)
        return tokens, ops.token_logprobs(logits, temperature, tokens)
    tokens, logprobs = ops.sample(logits, temperature, uniform)
    if metadata.greedy:
        rows = upload(metadata.greedy, logits.device)
        own = logits.index_select(0, rows)
        tokens[rows] = best = own.argmax(-1)
        logprobs[rows] = ops.token_logprobs(own, temperature[rows], best)
    return tokens, logprobs


def _columns(metadata: SamplingMetadata, device: torch.device) -> tuple[Tensor, Tensor]:
    temperature = numpy.array(metadata.temperatures, numpy.float32)
    return upload(temperature, device), upload(numpy.array(metadata.uniforms), device)


def _across_ranks(model: Model, logits: Tensor, metadata: SamplingMetadata) -> dict[str, Tensor]:
    """Samples from logits that are sharded by vocabulary. Each row's random number selects a rank
    by its probability mass, and then a token within that rank's shard."""
    tp, (temperature, uniform) = model.tp, _columns(metadata, logits.device)
    log_masses = tp.stack((logits / temperature[:, None]).logsumexp(1)).double().log_softmax(0)
    masses = log_masses.exp()  # [ranks, rows]
    ends = masses.cumsum(0)
    within = (1 - (ends[tp.rank] - uniform) / masses[tp.rank]).nan_to_num().clamp(0, 1 - 1e-12)
    tokens, logprobs = ops.sample(logits, temperature, within)
    own = torch.stack([tokens + model.vocabulary.start, logprobs + log_masses[tp.rank]])
    chosen = tp.sum_(torch.where((ends[:-1] <= uniform).sum(0) == tp.rank, own, 0))
    return {"tokens": chosen[0].long(), "logprobs": chosen[1]}


def read(found: Mapping[str, Tensor], metadata: SamplingMetadata) -> SamplerOutput:
    """Turns the host's copy of what `sample` found into a sampler output."""
    if not numpy.isfinite(found["logprobs"].numpy()).all():
        raise Diverged(
            "The model's logits are not finite. If training led here, lower the learning rate."
        )
    columns = ("raw_logprobs", "top_ids", "top_logprobs")
    reported = zip(*(found[name].tolist() for name in columns if name in found), strict=True)
    tops = {
        row: TopLogprobs(raw, list(zip(ids, values, strict=True))[:count])
        for (row, count), (raw, ids, values) in zip(
            metadata.top_logprobs.items(), reported, strict=True
        )
    }
    tokens, logprobs = found["tokens"].tolist(), found["logprobs"].tolist()
    return SamplerOutput(tokens, logprobs, _draws(found, metadata), tops)


def _draws(found: Mapping[str, Tensor], metadata: SamplingMetadata) -> dict[int, Draw]:
    best, counts, allowed, routes = (
        iter(found[name].numpy() if name in found else ())
        for name in ("best", "counts", "allowed", "routes")
    )
    kept: dict[int, Kept] = {
        row: tuple(ids[:count].tolist()) if count <= MAX_KEPT_IDS else int(count)
        for row, ids, count in zip(metadata.truncated, best, counts, strict=True)
    }
    kept.update(zip(metadata.masked, map(_as_kept, allowed), strict=True))
    routed = {
        row: tuple(route.tobytes() for route in islice(routes, count))
        for row, count in enumerate(metadata.routes)
    }
    forced = {row for row, bias in metadata.biases.items() if (bias > -torch.inf).sum() == 1}
    return {
        row: Draw(
            temperature=metadata.temperatures[row],
            kept=kept.get(row),
            routes=routed.get(row, ()),
            weight_version=metadata.weight_version,
            forced=row in forced,
        )
        for row in {*kept, *routed, *forced}
    }


def _as_kept(allowed: NDArray[numpy.bool_]) -> Kept:
    ids = numpy.flatnonzero(allowed)
    return tuple(ids.tolist()) if len(ids) <= MAX_KEPT_IDS else numpy.packbits(allowed).tobytes()
