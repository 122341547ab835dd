"""The engine schedules requests over the replicas. Callers submit, step and read the outputs."""

import gc
import itertools
import logging
from collections.abc import Hashable, Sequence
from typing import Protocol

from areno.base.errors import ArenoError
from areno.batch.sequences import SamplingParams
from areno.engine.executor import CacheTooLarge, ForwardPass, PassTooLarge, ReplicaBatch
from areno.engine.plan import Plan
from areno.engine.request import Decode, LogitsProcessor, Request, RequestOutput, sampling_metadata
from areno.engine.sampler import SamplerOutput
from areno.engine.scheduler import Scheduler
from areno.engine.sequence import SequenceState
from areno.nn.cache import CacheSize, Kind
from areno.nn.model import Model

_MOST_AFFINITY_KEYS = 100_000
# Below this many tokens, a prefill is too small to be why its pass does not fit.
_SMALLEST_PREFILL = 256
_LOG = logging.getLogger("areno")


class Executors(Protocol):
    """The engine runs its passes on one `Executor`, or on an executor on each of many ranks."""

    def run(self, passes: Sequence[ForwardPass], wanted: int) -> list[SamplerOutput]:
        """Starts `passes`, and returns each replica's output of the pass `wanted`."""

    def drop_cache(self) -> None: ...


class Engine:
    def __init__(
        self,
        model: Model,
        executors: Executors,
        schedulers: Sequence[Scheduler],
        eos_ids: frozenset[int] = frozenset(),
        decode: Decode | None = None,
    ) -> None:
        """Builds an engine with one of `schedulers` for each replica, which has its own cache."""
        self.model, self.schedulers = model, schedulers
        self.weight_version = self.computed_tokens = self._restarts = 0
        self._executors, self._eos_ids, self._decode = executors, eos_ids, decode
        self._requests: dict[int, Request] = {}
        self._homes: dict[int, Scheduler] = {}  # each request's scheduler
        self._paused: set[int] = set()
        self._affinities: dict[Hashable, Scheduler] = {}
        self.records_routes = bool(model.experts)
        # Turn this off while sampling what will not be trained on.
        self.keeps_activations = True
        # A replica has sliding windows and recurrent states for this many requests.
        self.max_running_seqs: int | None = None
        # Each decode step is planned and queued while the one before it computes.
        self.runs_ahead = model.placement.on_gpu and model.can_replay
        self._ahead: ForwardPass | None = None
        self._ids, self._passes = itertools.count(), itertools.count()

    @property
    def busy(self) -> bool:
        return len(self._requests) > len(self._paused)

    @property
    def longest_sequence(self) -> int:
        return min(self.model.config.context_len, self._slots + 1)

    @property
    def max_running(self) -> int:
        return sum(scheduler.max_running for scheduler in self.schedulers)

    @max_running.setter
    def max_running(self, count: int) -> None:
        for scheduler in self.schedulers:
            scheduler.max_running = min(
                -(-count // len(self.schedulers)), self.max_running_seqs or count
            )

    @property
    def _slots(self) -> int:
        return self.schedulers[0].pool.capacity * self.schedulers[0].pool.page_size

    @property
    def _cache_size(self) -> CacheSize:
        first = self.schedulers[0]
        window = first.windows.capacity * first.pool.page_size if first.windows else 0
        states = first.states.capacity if first.states else 0
        slots: dict[Kind, int] = {"tokens": self._slots, "window": window, "states": states}
        return CacheSize(slots, first.pool.page_size)

    def submit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        logits_processor: LogitsProcessor | None = None,
        top_logprobs: int | None = None,
        affinity_key: Hashable = None,
        streams: bool = True,
        client: Hashable = None,
        scores_top: int | None = None,
    ) -> int:
        """Queues a request and returns its id. Requests with the same `affinity_key`, or else the
        same prompt, go to the same replica. Unless it `streams`, a request has only one output.

        Requests of different `client`s share the engine fairly. With `scores_top`, the prompt's
        log-probs are reported too, each with that many top tokens.
        """
        max_length = self._max_length(prompt, params)
        self.model.check_tokens(prompt)
        if params.stop and self._decode is None:
            raise ArenoError("Stop strings need a tokenizer, and this checkpoint has none.")
        sequence = SequenceState(next(self._ids), list(prompt), client, scores_top=scores_top)
        scheduler = self._scheduler_for(affinity_key or hash(tuple(prompt)))
        request = Request(
            sequence,
            params,
            max_length,
            self._eos_ids,
            self._decode,
            logits_processor,
            top_logprobs,
            streams,
        )
        self._requests[sequence.id], self._homes[sequence.id] = request, scheduler
        scheduler.add(sequence)
        return sequence.id

    def abort(self, request_id: int) -> None:
        """Frees a request's pages. A request that has already ended is ignored."""
        self.pause(request_id)
        self._paused.discard(request_id)
        if self._requests.pop(request_id, None):
            del self._homes[request_id]

    def pause(self, request_id: int) -> None:
        """Takes a request out of its scheduler. Its pages stay cached until others need them."""
        if request_id in self._requests and request_id not in self._paused:
            self._homes[request_id].remove(self._requests[request_id].sequence)
            self._paused.add(request_id)

    def resume(self, request_id: int) -> None:
        if request_id in self._paused:
            self._paused.remove(request_id)
            self._homes[request_id].add(self._requests[request_id].sequence)

    def drop_cache(self) -> None:
        """Frees the cache's memory. Running requests will prefill again."""
        for scheduler in self.schedulers:
            scheduler.restart()
        self._ahead = None
        self._restarts += 1
        self._executors.drop_cache()
        if not self.busy:
            self._affinities.clear()

    def publish(self) -> None:
        """Starts a new weight version, and drops the cache, which the old weights computed."""
        self.drop_cache()
        self.weight_version += 1

    def step(self) -> list[RequestOutput]:
        """Runs one forward pass on each replica, and returns the requests' outputs."""
        try:
            started, self._ahead = self._ahead, None
            pending = started or self._prepare([each.plan() for each in self.schedulers])
            passes, plans = [] if started else [pending], [r.plan for r in pending.replicas]
            if not any(plan.token_count for plan in plans):
                return []
            if self._can_run_ahead():
                later = [*map(Scheduler.plan_ahead, self.schedulers, plans)]
                self._ahead = self._prepare(later, is_ahead=True)
                passes.append(self._ahead)
            sampled = zip(plans, self._executors.run(passes, pending.number), strict=True)
            return [output for plan, own in sampled for output in self._append(plan, own)]
        except (CacheTooLarge, PassTooLarge) as error:
            self.drop_cache()
            is_in_pass = isinstance(error, PassTooLarge)
            if not ((is_in_pass and self._shrink_prefills(plans)) or self._shrink_cache()):
                raise
        except BaseException:
            self.drop_cache()  # the plans' pages are marked as written, but were not
            raise
        gc.collect()  # the error's frames hold the cache and the activations, in a cycle
        return []

    def _shrink_prefills(self, plans: Sequence[Plan]) -> bool:
        """Halves the tokens that a pass prefills, if they are many, and returns whether it did."""
        largest = max(plan.prefilled_tokens for plan in plans)  # an image may overrun the limit
        tokens = min(largest, self.schedulers[0].max_prefill_tokens or largest) // 2
        if tokens < _SMALLEST_PREFILL:
            return False
        for scheduler in self.schedulers:
            scheduler.max_prefill_tokens = tokens
        _LOG.warning("Memory is short: a pass now prefills at most %d tokens.", tokens)
        return True

    def _shrink_cache(self) -> bool:
        """Shrinks the cache by a quarter if all requests still fit, and returns whether it did."""
        pool = self.schedulers[0].pool
        pages = pool.capacity * 3 // 4
        if pages * pool.page_size < max(each.max_length for each in self._requests.values()):
            return False
        for scheduler in self.schedulers:
            scheduler.pool.capacity = pages
        _LOG.warning("Memory is short: the cache is now %d tokens.", self._slots)
        return True

    def _prepare(self, plans: Sequence[Plan], is_ahead: bool = False) -> ForwardPass:
        replicas: list[ReplicaBatch] = []
        shared = self.model.config.vocab_size, self.weight_version, self.records_routes, is_ahead
        for plan, scheduler in zip(plans, self.schedulers, strict=True):
            scheduler.commit()
            requests = [self._requests[request_id] for request_id in plan.sampling_ids]
            replicas.append(ReplicaBatch(plan, sampling_metadata(requests, *shared)))
            self.computed_tokens += plan.token_count
        keeps = self.keeps_activations and not self.runs_ahead  # a token must be known to be kept
        cache = self._cache_size, self._restarts
        return ForwardPass(next(self._passes), replicas, *cache, is_ahead, keeps)

    def _can_run_ahead(self) -> bool:
        """Returns whether every running request's token after the next can be planned now."""
        if not (self.runs_ahead and all(each.can_plan_ahead for each in self.schedulers)):
            return False
        running = [self._requests[s.id] for each in self.schedulers for s in each.running]
        must_wait = (r.needs_last_token or r.sequence.computed + 1 >= r.max_length for r in running)
        return bool(running) and not any(must_wait)

    def _append(self, plan: Plan, sampled: SamplerOutput) -> list[RequestOutput]:
        outputs, version = [], self.weight_version
        for chunk in plan.chunks if sampled.prompt_logprobs else ():
            if scores := sampled.prompt_logprobs.get(chunk.request_id):
                self._requests[chunk.request_id].add_prompt_logprobs(chunk.position, scores)
        for row, request in enumerate(map(self._requests.get, plan.sampling_ids)):
            if request is None:  # it has ended since the pass was planned
                continue
            token, logprob = sampled.tokens[row], sampled.logprobs[row]
            draw, top = sampled.draws.get(row), sampled.top_logprobs.get(row)
            if output := request.append(token, logprob, version, draw, top):
                outputs.append(output)
                if output.result:
                    self.abort(output.request_id)
        return outputs

    def _scheduler_for(self, key: Hashable) -> Scheduler:
        if len(self.schedulers) == 1:
            return self.schedulers[0]
        if len(self._affinities) >= _MOST_AFFINITY_KEYS:
            self._affinities.clear()
        if key not in self._affinities:
            self._affinities[key] = min(self.schedulers, key=lambda each: each.tokens_in_hand)
        return self._affinities[key]

    def _max_length(self, prompt: Sequence[int], params: SamplingParams) -> int:
        context = min(self.model.config.context_len, params.max_context_len or 1 << 62)
        longest_prompt = min(context - 1, params.max_prompt_len or context)
        if not 0 < len(prompt) <= longest_prompt:
            raise ArenoError(
                f"A prompt has {len(prompt)} tokens, and must have 1 to {longest_prompt} "
                "(set by max_prompt_len, max_context_len and the model's context)."
            )
        max_length = min(context, len(prompt) + params.max_new_tokens)
        if max_length - 1 > self._slots:
            raise ArenoError(
                f"A request may reach {max_length} tokens, but the cache holds {self._slots}. "
                "Lower max_new_tokens, raise max_cache_tokens, or free some memory."
            )
        return max_length
