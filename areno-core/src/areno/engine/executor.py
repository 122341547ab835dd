"""An executor runs, on one rank, the forward passes that the engine has planned."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from areno.base.device import explain_oom, release_memory, upload
from areno.base.errors import ArenoError
from areno.batch.forest import merge
from areno.batch.tokens import ids_of
from areno.engine.batches import DecodeSteps, forest_of
from areno.engine.keeper import Keeper
from areno.engine.plan import Chunk, Plan
from areno.engine.sampler import PendingOutputs, SamplerOutput, SamplingMetadata, TopLogprobs
from areno.nn.cache import CacheSize, PagedCache
from areno.nn.decoder import Decoder
from areno.nn.kept import KeptActivations


class CacheTooLarge(ArenoError):
    """Something else has taken memory since the cache was sized."""


@dataclass(frozen=True)
class ReplicaBatch:
    plan: Plan
    metadata: Sequence[SamplingMetadata]  # one for each chunk that samples


@dataclass(frozen=True)
class ForwardPass:
    number: int
    replicas: Sequence[ReplicaBatch]  # one for each replica
    cache_size: CacheSize
    # If set, the input tokens are not known yet. Each is an index into the previous pass's output.
    is_ahead: bool = False
    keeps_activations: bool = False


class Executor:
    def __init__(self, model: Decoder, replica: int = 0, eager_decode: bool = False) -> None:
        self._model, self._replica = model, replica
        self._cache: PagedCache | None = None
        # A step with collectives in it is not captured as a graph.
        eager = eager_decode or model.tp.size > 1
        self.kept = KeptActivations(model)
        self._keeper = Keeper(self.kept)
        self._steps = DecodeSteps(model, eager, self.kept) if model.can_replay else None
        self._started: dict[int, PendingOutputs] = {}

    def drop_cache(self) -> None:
        self._started.clear()
        self._keeper.forget_slots()
        if self._cache:
            self._cache = None
            release_memory(self._model.placement.device)

    def close(self) -> None:
        self._steps = None
        self.kept.resize(0)
        self.drop_cache()

    @torch.inference_mode()
    def run(self, passes: Sequence[ForwardPass], wanted: int) -> list[SamplerOutput]:
        """Starts each of `passes`, and then waits for the one whose number is `wanted`."""
        with explain_oom(
            "Lower --max-cache-tokens or --max-running-prompts.", self._model.tp.size > 1
        ):
            for each in passes:
                self._start(each)
        pending = self._started.get(wanted)
        self._started = {number: each for number, each in self._started.items() if number > wanted}
        return pending.wait() if pending else []

    @torch.inference_mode()
    def prompt_logprobs(self, prompt: Sequence[int], count: int) -> list[TopLogprobs]:
        """Returns the top log-probs at each token of `prompt` after the first. The pass bypasses
        the cache, whose pages hold no logits."""
        model = self._model
        if self._replica:
            return []
        hidden = model(merge([list(prompt)])[0])[:-1]
        parts = (model.whole_logits(model.logits(part)).log_softmax(1) for part in hidden.split(64))
        rows = (row for part in parts for row in part)
        return [
            TopLogprobs.of(row, token, count)
            for row, token in zip(rows, ids_of(prompt[1:]), strict=True)
        ]

    def _start(self, batch: ForwardPass) -> None:
        model, replica = self._model, batch.replicas[self._replica]
        if not (chunks := replica.plan.chunks):
            return
        cache = self._cache_of(batch.cache_size)
        cache.copy("tokens", replica.plan.copies)
        cache.copy("window", replica.plan.window_copies)
        rows = self._keeper.rows_for(replica.plan, cache.size.page_size, batch.keeps_activations)
        if self._steps and all(chunk.only_decodes for chunk in chunks):
            earlier = self._started[batch.number - 1].tokens if batch.is_ahead else None
            hidden = self._steps.run(chunks, cache, rows, earlier)
        else:
            forest = forest_of(chunks, cache.size.page_size)
            hidden = model(replace(forest, products=self.kept.writer(torch.tensor(rows))), cache)
            ends = zip(accumulate(len(chunk.tokens) for chunk in chunks), chunks, strict=True)
            wanted = [end - 1 for end, chunk in ends if chunk.samples]
            hidden = hidden.index_select(0, upload(wanted, hidden.device, torch.int64))
        if replica.metadata:
            routes = self._routes([c for c in chunks if c.samples], replica.metadata, cache)
            logits = model.logits(hidden)
            self._started[batch.number] = PendingOutputs(model, logits, replica.metadata, routes)

    def _cache_of(self, size: CacheSize) -> PagedCache:
        if self._cache is None or self._cache.size != size:
            self._cache = None
            release_memory(self._model.placement.device)
            try:
                self._cache = PagedCache(self._model, size, self._model.placement)
            except torch.OutOfMemoryError as error:
                if self._model.tp.size > 1:
                    raise
                raise CacheTooLarge(
                    "The GPU ran out of memory for the cache. Lower --max-new-tokens or "
                    "--max-running-prompts, or free some."
                ) from error
        return self._cache

    def _routes(
        self, chunks: Sequence[Chunk], metadata: Sequence[SamplingMetadata], cache: PagedCache
    ) -> Tensor | None:
        """Returns the expert routes [tokens, layers * experts] of each row's latest tokens."""
        size = cache.size.page_size
        slots = [
            chunk.context.pages[place // size] * size + place % size
            for chunk, row in zip(chunks, metadata, strict=True)
            for place in range(chunk.context.length - row.routes, chunk.context.length)
        ]
        if not slots:
            return None
        rows = upload(slots, self._model.placement.device)
        layers = [cache.stores[layer][0].index_select(0, rows) for layer in self._model.experts]
        return torch.cat(layers, dim=1).short()
