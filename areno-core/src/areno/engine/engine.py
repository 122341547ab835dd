"""Schedules requests over the replicas. Nothing here waits: submit, step, read the events."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from areno.engine.executor import Job
from areno.engine.request import Decode, Request, Steering
from areno.engine.sampler import Ask, Odds, Pick
from areno.engine.scheduler import Scheduler, Stream
from areno.errors import ArenoError
from areno.nn.cache import Kind
from areno.nn.decoder import Decoder
from areno.sequences import Draw, RolloutSequence, SamplingParams

_REMEMBERED_HOMES = 100_000


class Executors(Protocol):
    """An `Executor`, or one on each of many ranks."""

    def run(self, jobs: Sequence[Job]) -> list[Pick]:
        """The picks of each replica in turn."""

    def prompt_odds(self, prompt: Sequence[int], count: int) -> list[Odds]: ...

    def drop_cache(self) -> None: ...


@dataclass(frozen=True)
class TokenEvent:
    request_id: int
    token: int
    logprob: float
    draw: Draw
    odds: Odds | None  # if the request asked for top log-probs
    cached_tokens: int
    result: RolloutSequence | None  # the whole output, with a request's last token


class Engine:
    def __init__(
        self,
        model: Decoder,
        executors: Executors,
        schedulers: Sequence[Scheduler],
        eos_ids: frozenset[int] = frozenset(),
        decode: Decode | None = None,
    ) -> None:
        """Each replica has a scheduler, and a cache of its own."""
        self.model, self.schedulers = model, schedulers
        self.weight_version = self.computed_tokens = 0
        self._executors, self._eos_ids, self._decode = executors, eos_ids, decode
        self._requests: dict[int, tuple[Request, Scheduler]] = {}
        self._homes: dict[Hashable, Scheduler] = {}
        self.records_routes = bool(model.experts)
        self.seats: int | None = None  # the requests that a replica has windows and states for
        self._ids = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    @property
    def longest_sequence(self) -> int:
        return min(self.model.config.context_len, self._slots + 1)

    @property
    def max_running(self) -> int:
        return sum(scheduler.max_running for scheduler in self.schedulers)

    @max_running.setter
    def max_running(self, count: int) -> None:
        for scheduler in self.schedulers:
            scheduler.max_running = min(-(-count // len(self.schedulers)), self.seats or count)

    @property
    def _slots(self) -> int:
        return self.schedulers[0].pool.capacity * self.schedulers[0].pool.page_size

    @property
    def _stores(self) -> dict[Kind, int]:
        first = self.schedulers[0]
        window = first.windows.capacity * first.pool.page_size if first.windows else 0
        return {
            "tokens": self._slots,
            "window": window,
            "states": first.states.capacity if first.states else 0,
        }

    def submit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        steering: Steering | None = None,
        top_logprobs: int | None = None,
        kin: Hashable = None,
    ) -> int:
        """Requests of the same `kin`, or else the same prompt, go to the same replica."""
        max_length = self._max_length(prompt, params)
        self.model.check_tokens(prompt)
        if params.stop and self._decode is None:
            raise ArenoError("Stop strings need a tokenizer, and this checkpoint has none.")
        stream, home = Stream(next(self._ids), list(prompt)), self._home(kin or hash(tuple(prompt)))
        request = Request(
            stream, params, max_length, self._eos_ids, self._decode, steering, top_logprobs
        )
        self._requests[stream.id] = request, home
        home.add(stream)
        return stream.id

    def abort(self, request_id: int) -> None:
        """Frees a request's pages. One that has already ended is ignored."""
        if request_id in self._requests:
            request, home = self._requests.pop(request_id)
            home.remove(request.stream)

    def drop_cache(self) -> None:
        """Gives the cache's memory back. Running requests prefill again."""
        for scheduler in self.schedulers:
            scheduler.restart()
        self._executors.drop_cache()
        if not self.busy:
            self._homes.clear()

    def publish(self) -> None:
        """Call when the weights have changed: cached state belongs to one version of them."""
        self.drop_cache()
        self.weight_version += 1

    def prompt_odds(self, prompt: Sequence[int], count: int) -> list[Odds]:
        self.model.check_tokens(prompt)
        return self._executors.prompt_odds(prompt, count)

    def step(self) -> list[TokenEvent]:
        """One forward pass on each replica, and an event for each token that was sampled."""
        jobs: list[Job] = []
        asked: list[tuple[Request, Ask]] = []
        try:
            for plan in (scheduler.plan() for scheduler in self.schedulers):
                requests = [self._requests[c.request_id][0] for c in plan.chunks if c.samples]
                asks = [
                    request.ask(self.model.config.vocab_size, self.records_routes)
                    for request in requests
                ]
                jobs.append(Job(plan, asks, self._stores))
                asked += zip(requests, asks, strict=True)
            if not (tokens := sum(len(chunk.tokens) for job in jobs for chunk in job.plan.chunks)):
                return []
            picks = self._executors.run(jobs)
        except BaseException:
            self.drop_cache()  # the plans' pages are listed as filled, and are not
            raise
        self.computed_tokens += tokens
        for scheduler in self.schedulers:
            scheduler.commit()
        return [self._take(*pair, pick) for pair, pick in zip(asked, picks, strict=True)]

    def _take(self, request: Request, ask: Ask, pick: Pick) -> TokenEvent:
        draw = Draw(
            temperature=request.params.logprob_temperature,
            kept=pick.kept,
            routes=pick.routes,
            weight_version=self.weight_version,
            forced=ask.bias is not None and int((ask.bias > -torch.inf).sum()) == 1,
        )
        if ended := request.append(pick.token, pick.logprob, draw):
            self.abort(request.stream.id)
        stream, result = request.stream, request.output if ended else None
        return TokenEvent(
            stream.id, pick.token, pick.logprob, draw, pick.odds, stream.cached or 0, result
        )

    def _home(self, kin: Hashable) -> Scheduler:
        if len(self.schedulers) == 1:
            return self.schedulers[0]
        if len(self._homes) >= _REMEMBERED_HOMES:
            self._homes.clear()
        if kin not in self._homes:
            self._homes[kin] = min(self.schedulers, key=lambda each: each.tokens_in_hand)
        return self._homes[kin]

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
