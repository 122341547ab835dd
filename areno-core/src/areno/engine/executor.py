"""Computes what the engine has planned, on one rank."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from areno.engine.sampler import Ask, Odds, Pick, pick
from areno.engine.scheduler import Plan
from areno.forest import Forest, Visibility, merge
from areno.nn.cache import Cache
from areno.nn.decoder import Decoder


@dataclass(frozen=True)
class Job:
    plan: Plan
    asks: Sequence[Ask]  # one for each chunk that samples
    slots: int  # in the cache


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
        return pick(self._model, logits, job.asks) if job.asks else []

    @torch.inference_mode()
    def prompt_odds(self, prompt: Sequence[int], count: int) -> list[Odds]:
        """Of each token after the first. It runs beside the cache, whose pages hold no logits."""
        model = self._model
        if self._replica:
            return []
        hidden = model(merge([list(prompt)])[0])[:-1]
        parts = (model.whole_logits(model.logits(part)).log_softmax(1) for part in hidden.split(64))
        rows = (row for part in parts for row in part)
        return [Odds.of(row, token, count) for row, token in zip(rows, prompt[1:], strict=True)]

    def _forward(self, job: Job) -> Tensor:
        """Logits [chunks that sample, this rank's vocabulary]."""
        if self._cache is None:
            self._cache = Cache(self._model, job.slots)
        if job.plan.copies:
            self._cache.copy(*zip(*job.plan.copies, strict=True))
        chunks = job.plan.chunks
        forest = Forest(
            torch.tensor([token for chunk in chunks for token in chunk.tokens]),
            torch.tensor([c.position + i for c in chunks for i in range(len(c.tokens))]),
            [None] * len(chunks),
            Visibility.of([len(c.tokens) for c in chunks], [c.context for c in chunks]),
            torch.tensor([slot for chunk in chunks for slot in chunk.slots]),
        )
        last_tokens = forest.visibility.token_offsets[1:] - 1
        wanted = last_tokens[torch.tensor([chunk.samples for chunk in chunks])]
        return self._model.logits(self._model(forest, self._cache)[wanted])
