"""The inference engine of one replica. Callers submit requests, step, and read the outputs."""

import gc
import heapq
import itertools
import logging
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from areno.base.errors import ArenoError
from areno.batch.sequences import SamplingParams
from areno.batch.tokens import about_images
from areno.engine.executor import CacheTooLarge, ForwardPass, PassTooLarge
from areno.engine.plan import Plan
from areno.engine.request import Decode, NewRequest, Request, RequestOutput, sampling_metadata
from areno.engine.sampler import SamplerOutput
from areno.engine.scheduler import Scheduler
from areno.engine.sequence import SequenceState
from areno.nn.cache import CacheSize, Kind
from areno.nn.model import Model

# Below this many tokens, a prefill is too small to be why its pass does not fit.
_SMALLEST_PREFILL = 256
# A cache grows by at least this factor, because its graphs must then be captured again.
_GROWTH = 1.5
_LOG = logging.getLogger("areno")


class Executors(Protocol):
    """The engine runs its passes on one `Executor`, or on one on each of its replica's ranks."""

    def run(self, passes: Sequence[ForwardPass], wanted: int) -> SamplerOutput:
        """Starts `passes`, and returns the output of the pass `wanted`."""

    def drop_cache(self) -> None: ...


class DraftSource(Protocol):
    """Guesses the next tokens. The engine samples each position as usual, and keeps a sample only
    while the guesses before it were right. So no draft can change a token."""

    def propose(self, sequences: Sequence[SequenceState]) -> Mapping[SequenceState, Sequence[int]]:
        """Returns drafts for any of the `sequences`, which are all that the next pass decodes."""

    def observe(self, plan: Plan, seconds: float) -> None:
        """Is told of each pass, once its tokens have been added to the sequences."""


@dataclass(frozen=True)
class EngineLoad:
    running: int
    waiting: int
    pages_held: int
    pages: int
    preemptions: int


class Engine:
    def __init__(
        self,
        model: Model,
        executors: Executors,
        scheduler: Scheduler,
        eos_ids: frozenset[int] = frozenset(),
        decode: Decode | None = None,
    ) -> None:
        self.model, self.scheduler = model, scheduler
        self.weight_version = self.computed_tokens = self.restarts = 0
        self._executors, self._eos_ids, self._decode = executors, eos_ids, decode
        self._requests: dict[int, Request] = {}
        self._paused: set[int] = set()
        self.records_routes = bool(model.experts)
        # Turn this off while sampling what will not be trained on.
        self.keeps_activations = True
        # The cache has sliding windows and recurrent states for this many requests.
        self.max_running_seqs: int | None = None
        # Each decode step is planned and queued while the one before it computes.
        self.runs_ahead = model.placement.on_gpu and model.can_replay
        # If set, the cache has only this many of the pool's pages, and grows when it needs more.
        self.mapped_pages: int | None = None
        self.drafter: DraftSource | None = None
        self._rejected: list[int] = []  # the last pass's rows of wrong drafts
        self._ahead: ForwardPass | None = None
        self._ids, self._passes = itertools.count(), itertools.count()

    @property
    def busy(self) -> bool:
        return len(self._requests) > len(self._paused)

    @property
    def can_step(self) -> bool:
        """Returns whether `step` has anything to do now."""
        return self.busy

    @property
    def longest_sequence(self) -> int:
        return min(self.model.config.context_len, self._slots + 1)

    @property
    def max_running(self) -> int:
        return self.scheduler.max_running

    @max_running.setter
    def max_running(self, count: int) -> None:
        self.scheduler.max_running = min(count, self.max_running_seqs or count)

    def load(self) -> EngineLoad:
        own, pool = self.scheduler, self.scheduler.pool
        counts = len(own.running), len(own.waiting)
        return EngineLoad(*counts, pool.held, pool.capacity, own.preemptions)

    @property
    def _slots(self) -> int:
        return self.scheduler.pool.capacity * self.scheduler.pool.page_size

    @property
    def _cache_pages(self) -> int:
        capacity = self.scheduler.pool.capacity
        return capacity if self.mapped_pages is None else min(self.mapped_pages, capacity)

    @property
    def _cache_size(self) -> CacheSize:
        own, pages, size = self.scheduler, self._cache_pages, self.scheduler.pool.page_size
        window = own.windows.capacity if own.windows else 0
        if pages < own.pool.capacity:  # no page is evicted yet, so each takes one place at most
            window = min(window, pages)
        states = own.states.capacity if own.states else 0
        slots: dict[Kind, int] = {"tokens": pages * size, "window": window * size, "states": states}
        return CacheSize(slots, size)

    def submit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        affinity_key: Hashable = None,
        **options: Any,
    ) -> int:
        """Queues a request and returns its id. `options` are fields of `NewRequest`. Requests with
        the same `affinity_key`, or else the same prompt, go to the same replica."""
        max_length = self._max_length(prompt, params)
        self.model.check_tokens(prompt)
        if params.stop and self._decode is None:
            raise ArenoError("Stop strings need a tokenizer, and this checkpoint has none.")
        new = NewRequest(next(self._ids), prompt, params, max_length, **options)
        self.add(new, affinity_key)
        return new.id

    def add(self, new: NewRequest, affinity_key: Hashable = None) -> None:
        self._requests[new.id] = request = Request(new, self._eos_ids, self._decode)
        self.scheduler.policy = new.policy or self.scheduler.policy
        self.scheduler.add(request.sequence)

    def abort(self, request_id: int) -> None:
        """Frees a request's pages. A request that has already ended is ignored."""
        self.pause(request_id)
        self._paused.discard(request_id)
        self._requests.pop(request_id, None)

    def pause(self, request_id: int) -> None:
        """Takes a request out of its scheduler. Its pages stay cached until others need them."""
        if request_id in self._requests and request_id not in self._paused:
            self.scheduler.remove(self._requests[request_id].sequence)
            self._paused.add(request_id)

    def resume(self, request_id: int) -> None:
        if request_id in self._paused:
            self._paused.remove(request_id)
            self.scheduler.add(self._requests[request_id].sequence)

    def drop_cache(self) -> None:
        """Frees the cache's memory. Running requests will prefill again."""
        self.scheduler.restart()
        self._ahead = None
        self.restarts += 1
        self._executors.drop_cache()

    def publish(self) -> None:
        """Starts a new weight version, and drops the cache, which the old weights computed."""
        self.drop_cache()
        self.weight_version += 1

    def step(self) -> list[RequestOutput]:
        """Runs one forward pass, and returns the requests' outputs."""
        try:
            started, self._ahead = self._ahead, None
            pending = started or self._prepare(*self._with_drafts(self._plan()))
            passes, plan = [] if started else [pending], pending.plan
            if not plan.token_count:
                return []
            if self._can_run_ahead():
                self._ahead = self._prepare(self.scheduler.plan_ahead(plan), is_ahead=True)
                passes.append(self._ahead)
            began = time.perf_counter()
            outputs = self._append(plan, self._executors.run(passes, pending.number))
            if self.drafter:
                self.drafter.observe(plan, time.perf_counter() - began)
            return outputs
        except (CacheTooLarge, PassTooLarge) as error:
            self.drop_cache()
            is_in_pass = isinstance(error, PassTooLarge)
            if not ((is_in_pass and self._shrink_prefills(plan)) or self._shrink_cache()):
                raise
        except BaseException:
            self.drop_cache()  # the plan's pages are marked as written, but were not
            raise
        gc.collect()  # the error's frames hold the cache and the activations, in a cycle
        return []

    def _plan(self) -> Plan:
        """Plans the next pass. The cache grows if the pass needs more pages, or if no request is
        using it and it is much smaller than what the requests may fill."""
        pool, mapped = self.scheduler.pool, self._cache_pages
        # An evicted page would keep its place in the windows' cache, which `_cache_size` bounds.
        pool.evicts_from = None if self.scheduler.windows else mapped
        was_empty, was_idle, plan = not pool.used, not pool.held, self.scheduler.plan()
        is_outgrown = pool.used > mapped
        if mapped == pool.capacity or not (was_idle or is_outgrown):
            return plan
        lengths = (request.max_length for request in self._requests.values())
        longest = heapq.nlargest(self.scheduler.max_running, lengths)
        reachable = sum(-(-length // pool.page_size) for length in longest)
        if is_outgrown or reachable > _GROWTH * mapped:
            self.mapped_pages = max(reachable, int(_GROWTH * mapped))
        if was_empty or self._cache_pages == mapped:
            return plan
        self.scheduler.restart()  # the larger cache starts empty
        return self.scheduler.plan()

    def _with_drafts(self, plan: Plan) -> tuple[Plan, Sequence[Request]]:
        """Returns the plan with any drafts, and for each drafted token its request after it."""
        if not self.drafter or plan.chunks or not plan.decodes:
            return plan, ()
        sequences = [self._requests[each].sequence for each in plan.sampling_ids]
        later: list[Request] = []
        for sequence, draft in self.drafter.propose(sequences).items():
            request = self._requests[sequence.id]
            for token in draft:
                if not (after := request.after(token, self.model.config.vocab_size)):
                    break
                later.append(request := after)
        plan = self.scheduler.with_drafts(plan, {each.sequence: each.drafted for each in later})
        return plan, later[: plan.drafted]

    def _shrink_prefills(self, plan: Plan) -> bool:
        """Halves the tokens that a pass prefills, if they are many, and returns whether it did."""
        largest = plan.prefilled_tokens  # an image may overrun the limit
        tokens = min(largest, self.scheduler.max_prefill_tokens or largest) // 2
        if tokens < _SMALLEST_PREFILL:
            return False
        self.scheduler.max_prefill_tokens = tokens
        _LOG.warning("Memory is short: a pass now prefills at most %d tokens.", tokens)
        return True

    def _shrink_cache(self) -> bool:
        """Shrinks the cache by a quarter if all requests still fit, and returns whether it did."""
        pool = self.scheduler.pool
        pages = pool.capacity * 3 // 4
        if pages * pool.page_size < max(each.max_length for each in self._requests.values()):
            return False
        pool.capacity = pages
        _LOG.warning("Memory is short: the cache is now %d tokens.", self._slots)
        return True

    def _prepare(
        self, plan: Plan, drafts: Sequence[Request] = (), is_ahead: bool = False
    ) -> ForwardPass:
        self.scheduler.commit()
        self.computed_tokens += plan.token_count - plan.drafted
        requests = [self._requests[request_id] for request_id in plan.sampling_ids]
        requests[len(requests) - plan.drafted :] = drafts
        settings = self.model.config.vocab_size, self.weight_version, self.records_routes, is_ahead
        metadata = sampling_metadata(requests, *settings)
        keeps = self.keeps_activations and not self.runs_ahead  # a token must be known to be kept
        cache = self._cache_size, self.restarts
        rejected, self._rejected = self._rejected, []
        return ForwardPass(next(self._passes), plan, metadata, *cache, is_ahead, keeps, rejected)

    def _can_run_ahead(self) -> bool:
        """Returns whether every running request's token after the next can be planned now."""
        if not (self.runs_ahead and self.scheduler.can_plan_ahead):
            return False
        if self.scheduler.pages_used_ahead > self._cache_pages:
            return False
        running = [self._requests[each.id] for each in self.scheduler.running]
        must_wait = (r.needs_last_token or r.sequence.computed + 1 >= r.max_length for r in running)
        return bool(running) and not any(must_wait)

    def _append(self, plan: Plan, sampled: SamplerOutput) -> list[RequestOutput]:
        outputs, version = [], self.weight_version
        for chunk in plan.chunks if sampled.prompt_logprobs else ():
            if scores := sampled.prompt_logprobs.get(chunk.request_id):
                self._requests[chunk.request_id].add_prompt_logprobs(chunk.position, scores)
        first_draft = len(plan.sampling_ids) - plan.drafted
        for row, request in enumerate(map(self._requests.get, plan.sampling_ids)):
            if row >= first_draft and not (request and self._accept_draft(request, plan, row)):
                self._rejected.append(row)
                continue
            if request is None:  # it has ended since the pass was planned
                continue
            token, logprob = sampled.tokens[row], sampled.logprobs[row]
            draw, top = sampled.draws.get(row), sampled.top_logprobs.get(row)
            if output := request.append(token, logprob, version, draw, top):
                outputs.append(output)
                if output.result:
                    self.abort(output.request_id)
        for request_id in {*plan.sampling_ids[first_draft:]} & self._requests.keys():
            self.scheduler.drop_drafts(self._requests[request_id].sequence)
        return outputs

    def _accept_draft(self, request: Request, plan: Plan, row: int) -> bool:
        tokens, drafts = request.sequence.tokens, plan.decodes
        if len(tokens) != drafts.context.lengths[row] or tokens[-1] != drafts.tokens[row]:
            return False
        self.scheduler.accept_draft(request.sequence)
        self.computed_tokens += 1
        return True

    def _max_length(self, prompt: Sequence[int], params: SamplingParams) -> int:
        context = min(self.model.config.context_len, params.max_context_len or 1 << 62)
        longest_prompt = min(context - 1, params.max_prompt_len or context)
        if not 0 < len(prompt) <= longest_prompt:
            raise ArenoError(
                f"A prompt has {len(prompt)} tokens, and must have 1 to {longest_prompt} "
                "(set by max_prompt_len, max_context_len and the model's context)."
                + about_images(prompt)
            )
        max_length = min(context, len(prompt) + params.max_new_tokens)
        if max_length - 1 > self._slots:
            raise ArenoError(
                f"A request may reach {max_length} tokens, but the cache holds {self._slots}. "
                "Lower max_new_tokens, raise max_cache_tokens, or free some memory."
            )
        return max_length
