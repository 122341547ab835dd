"""The executor, which runs the engine's planned forward passes on one rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from areno.base.errors import ArenoError
from areno.batch.tokens import ids_of
from areno.engine.batches import DecodeSteps, forest_of
from areno.engine.plan import Chunk, Plan
from areno.engine.sampler import PendingOutput, SamplerOutput, SamplingMetadata, TopLogprobs
from areno.hardware.device import upload
from areno.hardware.gpu_memory import FixedAddress, release_memory
from areno.nn.activation_cache import NOWHERE, ActivationCache, prefix_key
from areno.nn.cache import CacheSize, PagedCache
from areno.nn.model import Model


class CacheTooLarge(ArenoError):
    """Something else has taken memory since the cache was sized."""


class PassTooLarge(ArenoError):
    """A forward pass did not fit the memory that the cache leaves."""


@dataclass(frozen=True)
class ForwardPass:
    number: int
    plan: Plan
    metadata: SamplingMetadata  # for the rows that sample
    cache_size: CacheSize
    restarts: int  # how many times the engine has dropped the cache
    # If set, the input tokens are not known yet. Each is an index into the previous pass's output.
    is_ahead: bool = False
    keeps_activations: bool = False
    rejected: Sequence[int] = ()  # the rows of the pass before whose drafts were wrong


class Executor:
    def __init__(self, model: Model, eager_decode: bool = False) -> None:
        self._model = model
        self._cache: PagedCache | None = None
        self._memory = FixedAddress(model.placement.device)
        self._followed: tuple[int, CacheSize] | None = None  # these are the same on every rank
        # A CUDA graph can hold NCCL's collectives, but a CPU's recording cannot hold Gloo's.
        eager = eager_decode or (model.tp.size > 1 and not model.placement.on_gpu)
        self.kept = ActivationCache(model)
        self._activation_rows = ActivationRows(self.kept)
        self._steps = DecodeSteps(model, eager, self.kept) if model.can_replay else None
        self._started: dict[int, PendingOutput] = {}
        self._scored: dict[int, dict[int, list[TopLogprobs]]] = {}  # by pass, and then by request

    def drop_cache(self) -> None:
        self._started.clear()
        self._scored.clear()
        self._activation_rows.forget_slots()
        if self._cache:
            self._cache = None
            release_memory(self._model.placement.device)

    def forget_graphs(self) -> None:
        """Forgets the recorded decode steps, which hold the addresses of the weights."""
        if self._steps:
            self._steps.forget()

    def close(self) -> None:
        self._steps = None
        self.kept.resize(0)
        self.drop_cache()
        self._memory.release()

    @torch.inference_mode()
    def run(self, passes: Sequence[ForwardPass], wanted: int) -> SamplerOutput:
        """Starts each of `passes`, and then waits for the one whose number is `wanted`."""
        try:
            for each in passes:
                self._start(each)
        except torch.OutOfMemoryError as error:
            # The other tensor-parallel ranks wait in a collective, and cannot start again.
            kind = torch.OutOfMemoryError if self._model.tp.size > 1 else PassTooLarge
            raise kind(
                "The GPU ran out of memory. Lower --max-cache-tokens or --max-running-prompts."
            ) from error
        pending = self._started.get(wanted)
        self._started = {number: each for number, each in self._started.items() if number > wanted}
        output = pending.wait() if pending else SamplerOutput([], [], {}, {})
        return replace(output, prompt_logprobs=self._scored.pop(wanted, {}))

    def _start(self, batch: ForwardPass) -> None:
        model, plan = self._model, batch.plan
        cache = self._cache_of(batch.cache_size)
        if self._steps and (batch.restarts, batch.cache_size) != self._followed:
            self._steps.follow(cache)
        self._followed = batch.restarts, batch.cache_size
        cache.copy("tokens", plan.copies)
        cache.copy("window", plan.window_copies)
        self._activation_rows.release(batch.rejected)
        hidden = self._forward(batch, plan, cache)
        if len(hidden):
            routes = self._routes(plan, batch.metadata.routes, cache)
            model.choose_adapters(plan.sampling_adapters)
            logits = model.logits(hidden)
            self._started[batch.number] = PendingOutput(model, logits, batch.metadata, routes)

    def _forward(self, batch: ForwardPass, plan: Plan, cache: PagedCache) -> Tensor:
        """Runs `plan`, and returns the hidden states of the rows that sample."""
        rows = self._activation_rows.rows_for(plan, cache.size.page_size, batch.keeps_activations)
        chunks, decoded, parts = plan.chunks, len(plan.decodes), []
        # Beside a prefill, a GPU's decodes stay on their graph. A CPU's join the prefill's forest,
        # because reading the weights twice would cost it more.
        if decoded and self._steps and (self._model.placement.on_gpu or not chunks):
            earlier = self._started[batch.number - 1].tokens if batch.is_ahead else None
            parts.append(self._steps.run(plan.decodes, cache, rows[:decoded], earlier))
            rows = rows[decoded:]
        elif decoded:
            chunks = plan.decodes.as_chunks() + chunks
        if chunks:
            forest = forest_of(chunks, cache.size.page_size)
            products = self.kept.writer(torch.tensor(rows))
            self._model.choose_adapters(c.adapter for c in chunks for _ in c.tokens)
            hidden = self._model(replace(forest, products=products), cache)
            ends = [*zip(accumulate(len(chunk.tokens) for chunk in chunks), chunks, strict=True)]
            for end, chunk in ends:
                if chunk.scores:
                    scores = self._scores(hidden[end - len(chunk.tokens) : end], chunk)
                    self._scored.setdefault(batch.number, {})[chunk.request_id] = scores
            wanted = [end - 1 for end, chunk in ends if chunk.samples]
            parts.append(hidden.index_select(0, upload(wanted, hidden.device, torch.int64)))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _scores(self, hidden: Tensor, chunk: Chunk) -> list[TopLogprobs]:
        assert chunk.scores
        model, (following, count), scores = self._model, chunk.scores, list[TopLogprobs]()
        for part in hidden[: len(following)].split(64) if following else ():
            model.choose_adapters([chunk.adapter] * len(part))
            rows = model.whole_logits(model.logits(part)).log_softmax(1)
            tokens = ids_of(following[len(scores) :][: len(part)])
            scores += (TopLogprobs.of(*each, count) for each in zip(rows, tokens, strict=True))
        return scores

    def _cache_of(self, size: CacheSize) -> PagedCache:
        if self._cache is None or self._cache.size != size:
            self._cache = None
            release_memory(self._model.placement.device)
            try:
                dtype = self._model.placement.activation_dtype
                self._cache = PagedCache(self._model, size, self._memory, dtype)
            except torch.OutOfMemoryError as error:
                if self._model.tp.size > 1:
                    raise
                raise CacheTooLarge(
                    "The GPU ran out of memory for the cache. Lower --max-new-tokens or "
                    "--max-running-prompts, or free some."
                ) from error
        return self._cache

    def _routes(self, plan: Plan, counts: Sequence[int], cache: PagedCache) -> Tensor | None:
        """Returns the expert routes [tokens, layers * experts] of each row's latest tokens."""
        if not counts:
            return None
        size, contexts = cache.size.page_size, [c.context for c in plan.chunks if c.samples]
        slots = plan.decodes.context.slots().tolist() + [
            context.pages[place // size] * size + place % size
            for context, count in zip(contexts, counts[len(plan.decodes) :], strict=True)
            for place in range(context.length - count, context.length)
        ]
        rows = upload(slots, self._model.placement.device)
        layers = [cache.stores[layer][0].index_select(0, rows) for layer in self._model.experts]
        return torch.cat(layers, dim=1).short()


class ActivationRows:
    def __init__(self, kept: ActivationCache) -> None:
        self.kept = kept
        self._keys: dict[int, int] = {}  # for each slot, the key of the prefix that ends in it
        self._latest: list[tuple[int, int]] = []  # the key and the row of the last pass's tokens

    def forget_slots(self) -> None:
        self._keys, self._latest = {}, []

    def release(self, rejected: Sequence[int]) -> None:
        """Frees the rows that only the last pass's `rejected` tokens have."""
        if rejected and self._latest:
            wrong = {at: self._latest[at] for at in rejected}
            right = {key for at, (key, _) in enumerate(self._latest) if at not in wrong}
            for key, row in wrong.values():
                if row != NOWHERE and key not in right:
                    self.kept.release(key)

    def rows_for(self, plan: Plan, page_size: int, keeps: bool) -> list[int]:
        """Returns a row for each token of `plan`. Without `keeps`, every row is NOWHERE."""
        if not self.kept.capacity:
            return [NOWHERE] * plan.token_count
        keys, written, decoded = self._keys, [], plan.decodes.context
        keys |= {target: keys[source] for source, target in plan.copies}
        slots = decoded.slots().tolist(), decoded.slots(back=1).tolist()
        for token, slot, slot_before in zip(plan.decodes.tokens, *slots, strict=True):
            keys[slot] = prefix_key(keys[slot_before], token)
            written.append(keys[slot])
        for chunk in plan.chunks:
            page, offset = divmod(chunk.position - 1, page_size)
            key = keys[chunk.context.pages[page] * page_size + offset] if chunk.position else 0
            for slot, token in zip(chunk.context.slots, chunk.tokens, strict=True):
                key = keys[slot] = prefix_key(key, token)
                written.append(key)
        self._latest = [(key, self.kept.claim(key) if keeps else NOWHERE) for key in written]
        return [row for _, row in self._latest]
