"""Computes what the engine has planned, on one rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from areno.engine.sampler import Ask, Odds, Pick, pick
from areno.engine.scheduler import Chunk, Plan
from areno.forest import Forest, Visibility, Window, merge, placed, split_marks
from areno.nn.cache import Cache, Kind
from areno.nn.decoder import Decoder
from areno.tokens import ids_of


@dataclass(frozen=True)
class Job:
    plan: Plan
    asks: Sequence[Ask]  # one for each chunk that samples
    slots: dict[Kind, int]  # in the cache


class Executor:
    def __init__(self, model: Decoder, replica: int = 0) -> None:
        self._model, self._replica = model, replica
        self._cache: Cache | None = None

    def drop_cache(self) -> None:
        self._cache = None

    @torch.inference_mode()
    def run(self, jobs: Sequence[Job]) -> list[Pick]:
        """`jobs` has one for each replica."""
        job = jobs[self._replica]
        if not job.plan.chunks:
            return []
        logits = self._forward(job)
        picks = pick(self._model, logits, job.asks) if job.asks else []
        sampling = (chunk for chunk in job.plan.chunks if chunk.samples)
        return [
            replace(each, routes=self._routes(chunk, ask.routes)) if ask.routes else each
            for each, ask, chunk in zip(picks, job.asks, sampling, strict=True)
        ]

    @torch.inference_mode()
    def prompt_odds(self, prompt: Sequence[int], count: int) -> list[Odds]:
        """Of each token after the first. It runs beside the cache, whose pages hold no logits."""
        model = self._model
        if self._replica:
            return []
        hidden = model(merge([list(prompt)])[0])[:-1]
        parts = (model.whole_logits(model.logits(part)).log_softmax(1) for part in hidden.split(64))
        rows = (row for part in parts for row in part)
        return [
            Odds.of(row, token, count) for row, token in zip(rows, ids_of(prompt[1:]), strict=True)
        ]

    def _forward(self, job: Job) -> Tensor:
        """Logits [chunks that sample, this rank's vocabulary]."""
        if self._cache is None:
            self._cache = Cache(self._model, job.slots)
        self._cache.copy("tokens", job.plan.copies)
        self._cache.copy("window", job.plan.window_copies)
        forest = _forest(job.plan.chunks)
        last_tokens = forest.visibility.token_offsets[1:] - 1
        wanted = last_tokens[torch.tensor([chunk.samples for chunk in job.plan.chunks])]
        return self._model.logits(self._model(forest, self._cache)[wanted])

    def _routes(self, chunk: Chunk, count: int) -> tuple[bytes, ...]:
        """Of the context's last `count` tokens."""
        assert self._cache is not None
        runs = chunk.context[-count:]
        slots = [slot for first, length in runs for slot in range(first, first + length)][-count:]
        layers = [self._cache.stores[layer][0][slots] for layer in self._model.experts]
        return tuple(row.tobytes() for row in torch.cat(layers, dim=1).short().cpu().numpy())


def _forest(chunks: Sequence[Chunk]) -> Forest:
    lengths = [len(chunk.tokens) for chunk in chunks]
    ids, marks = split_marks([token for chunk in chunks for token in chunk.tokens])
    positions = torch.tensor([c.position + i for c in chunks for i in range(len(c.tokens))])
    window = None
    if recent := [chunk.window for chunk in chunks if chunk.window]:
        slots = torch.tensor([slot for own, _ in recent for slot in own])
        window = Window(Visibility.of(lengths, [runs for _, runs in recent]), slots)
    starts = zip(accumulate(lengths, initial=0), chunks, strict=False)
    return Forest(
        ids,
        positions,
        [None] * len(chunks),
        Visibility.of(lengths, [chunk.context for chunk in chunks]),
        torch.tensor([slot for chunk in chunks for slot in chunk.slots]),
        window,
        [chunk.states for chunk in chunks if chunk.states],
        marks,
        placed(
            positions, {start: chunk.coordinates for start, chunk in starts if chunk.coordinates}
        ),
    )
