"""Generation for one request, as a stream of deltas. A whole reply is the sum of its deltas."""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from areno.internal import EngineService, RequestOutput, quoted_error
from areno.plugin import ArenoError, SamplingParams
from areno_serve.decoding.grammars import Constraint
from areno_serve.decoding.params import engine_options
from areno_serve.decoding.thinking_budget import ThinkingBudget
from areno_serve.errors import ApiError
from areno_serve.fair_share import FairShare
from areno_serve.http.bodies import Body
from areno_serve.http.callers import Caller
from areno_serve.http.choice import Choice, Delta
from areno_serve.http.model import PreparedPrompt

# A request is paused once this many tokens wait for its client, beyond a few for each choice.
_BACKLOG, _BACKLOG_PER_CHOICE = 256, 4
# A reply with no limit is submitted in stretches of this many tokens. Each joins the back of the
# queue, so others get their turn, and the engine never has to keep room for the whole context.
_STRETCH = 1024

# A token's log-prob, and the likeliest tokens in its place with theirs.
TopLogprobs = tuple[float, list[tuple[int, float]]]


class _RequestLogitsProcessor:
    def __init__(
        self,
        body: Body,
        constraint: Constraint | None,
        budget: ThinkingBudget | None,
        stop_ids: Iterable[int],
    ) -> None:
        self._body, self._constraint, self._stop_ids = body, constraint, stop_ids
        self._budget = budget
        self._counts: Counter[int] = Counter()
        self._length = 0

    def adjust(self, logits: Tensor) -> bool:
        if self._budget and self._budget.adjust(logits):
            return True
        body = self._body
        shifts = defaultdict(float, body.logit_bias)
        if body.presence_penalty or body.frequency_penalty:
            for token, count in self._counts.items():
                shifts[token] -= body.presence_penalty + count * body.frequency_penalty
        if self._length < body.min_tokens:
            # The shift is finite, because a grammar may leave no other choice than to stop.
            shifts |= dict.fromkeys(self._stop_ids, -1e9)
        if shifts:
            logits[list(shifts)] += logits.new_tensor(list(shifts.values()))
        return bool(self._constraint and self._constraint.adjust(logits))

    def fork(self) -> "_RequestLogitsProcessor":
        constraint = self._constraint.fresh() if self._constraint else None
        budget = self._budget.fresh() if self._budget else None
        forked = _RequestLogitsProcessor(self._body, constraint, budget, self._stop_ids)
        forked._counts, forked._length = self._counts.copy(), self._length
        return forked

    def accept(self, token: int) -> None:
        self._counts[token] += 1
        self._length += 1
        if self._constraint:
            self._constraint.accept(token)
        if self._budget:
            self._budget.accept(token)


class Generation:
    """Samples `n` choices for each prompt of one request.

    The constructor makes every check, so a bad request fails before the reply's first byte.
    With `max_tokens` 0, it only puts the prompts in the cache.
    """

    def __init__(
        self,
        caller: Caller,
        body: Body,
        prompts: Sequence[PreparedPrompt],
        max_tokens: int | None,
        n: int = 1,
        top_logprobs: int | None = None,
    ) -> None:
        self.caller, self.prompts, self._top_logprobs = caller, prompts, top_logprobs
        self._only_prefills = max_tokens == 0
        self._is_open_ended = max_tokens is None and caller.default_max_tokens is None
        self.choices: list[Choice] = []
        self._requests: list[tuple[SamplingParams, _RequestLogitsProcessor | None]] = []
        vocabulary = caller.model.vocabulary
        vocabulary.check(body.logit_bias, "logit_bias")
        vocabulary.check(body.stop_token_ids, "stop_token_ids")
        stop_ids = {*body.stop_token_ids, *vocabulary.eos_ids}
        sharing = {"client": object(), "policy": FairShare()} if caller.competes else {}
        self._options = sharing | {"adapter": caller.model.adapter, "eos_ids": vocabulary.eos_ids}
        for prompt in prompts:
            honoured, params = caller.sampling(body, max_tokens, prompt)
            if prompt.constraint and params.ignore_eos:
                raise ApiError("'ignore_eos' cannot go with a constrained reply.", "ignore_eos")
            budget = prompt.thinking_budget
            if budget and budget.tokens_left >= params.max_new_tokens:
                budget = None  # it cannot be reached, and a logits processor slows decoding
            seeds = random.Random(None if params.seed is None else str(params.seed))
            for _ in range(n):
                self.choices.append(
                    choice := Choice(len(self.choices), prompt, honoured, vocabulary)
                )
                shifted = (
                    honoured.logit_bias
                    or honoured.presence_penalty
                    or honoured.frequency_penalty
                    or honoured.min_tokens
                )
                logits_processor = (
                    _RequestLogitsProcessor(
                        honoured, choice.constraint, budget and budget.fresh(), stop_ids
                    )
                    if shifted or choice.constraint or budget
                    else None
                )
                self._requests.append(
                    (params.model_copy(update={"seed": seeds.getrandbits(64)}), logits_processor)
                )

    @property
    def unfinished_choice(self) -> Choice:
        return next((each for each in self.choices if not each.finish_reason), self.choices[-1])

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """Yields the choices' deltas. Generation pauses while the caller falls behind in taking
        them, so a client that does not read holds no seat, and no more memory."""
        if self._only_prefills:
            await self._warm_cache()
            return
        loop, service = asyncio.get_running_loop(), self.caller.model.service
        arrived: asyncio.Queue[tuple[Choice, RequestOutput | Exception]] = asyncio.Queue()
        unfinished: dict[Choice, Any] = {}  # the controls of each one's request in the engine
        backlog, is_paused = _BACKLOG + _BACKLOG_PER_CHOICE * len(self.choices), False

        def arrive(choice: Choice, event: RequestOutput | Exception) -> None:
            nonlocal is_paused
            arrived.put_nowait((choice, event))
            if not is_paused and arrived.qsize() > backlog:
                is_paused = True
                for request in unfinished.values():
                    request.pause()

        def listener(choice: Choice, event: RequestOutput | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrive, choice, event)

        def submit(choice: Choice) -> None:
            params, logits_processor = self._requests[choice.index]
            tokens = choice.prompt.tokens + [event.token for event in choice.events]
            if self._is_open_ended:
                count = min(_STRETCH, service.longest_sequence - len(tokens))
                seed = (params.seed or 0) + len(choice.events)
                params = params.model_copy(update={"max_new_tokens": count, "seed": seed})
            unfinished[choice] = service.submit(
                tokens,
                params,
                partial(listener, choice),
                affinity_key=choice.prompt.affinity_key,
                logits_processor=logits_processor,
                top_logprobs=self._top_logprobs,
                **engine_options(params),
                **self._options,
            )
            if is_paused:
                unfinished[choice].pause()

        for choice in self.choices:
            submit(choice)
        try:
            while unfinished:
                if is_paused and arrived.empty():
                    is_paused = False
                    for request in unfinished.values():
                        request.resume()
                choice, event = await arrived.get()
                if choice not in unfinished:
                    continue  # this token was sampled before the abort reached the engine
                if isinstance(event, Exception):
                    raise _as_api_error(event, has_begun=bool(choice.events)) from event
                goes_on = self._ends_only_a_stretch(choice, event)
                delta = choice.take(replace(event, result=None) if goes_on else event)
                if delta.finish_reason:
                    unfinished.pop(choice).abort()
                    self.caller.finished(choice)
                elif goes_on:
                    submit(choice)
                yield delta
        finally:
            for request in unfinished.values():
                request.abort()

    def _ends_only_a_stretch(self, choice: Choice, event: RequestOutput) -> bool:
        if not (self._is_open_ended and event.result and event.result.finish_reason == "length"):
            return False
        length = len(choice.prompt.tokens) + len(choice.events) + 1
        return length < self.caller.model.service.longest_sequence

    async def _warm_cache(self) -> None:
        for choice in self.choices:
            prompt = choice.prompt
            event = await self._prefill(prompt.tokens, affinity_key=prompt.affinity_key)
            choice.cached_tokens, choice.finish_reason = event.cached_tokens, "length"

    async def prompt_logprobs(self, tokens: list[int], count: int) -> Sequence[TopLogprobs]:
        return (await self._prefill(tokens, scores_top=count)).prompt_logprobs

    async def _prefill(self, tokens: list[int], **options: Any) -> RequestOutput:
        """Computes a prompt in chunks, as any other is computed, and leaves it in the cache."""
        done: Future[RequestOutput | Exception] = Future()
        done.set_running_or_notify_cancel()  # so that the engine may set it after a disconnect
        service, params = self.caller.model.service, SamplingParams(max_new_tokens=1)
        request = service.submit(tokens, params, done.set_result, **options, **self._options)
        try:
            event = await asyncio.wrap_future(done)
        finally:
            request.abort()
        if isinstance(event, Exception):
            raise _as_api_error(event, has_begun=False) from event
        return event

    def token_counts(self) -> tuple[int, int, int, int]:
        """Counts the prompt, cached, generated and reasoning tokens, in that order.

        Cached tokens are part of the prompt's, and reasoning tokens are part of the generated.
        """
        firsts = self.choices[:: len(self.choices) // len(self.prompts)]
        return (
            sum(len(choice.prompt.tokens) for choice in firsts),
            sum(choice.cached_tokens for choice in firsts),
            sum(len(choice.events) for choice in self.choices),
            sum(choice.reasoning_tokens for choice in self.choices),
        )

    def usage(self) -> dict[str, object]:
        prompt, cached, generated, reasoning = self.token_counts()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


def _as_api_error(error: Exception, has_begun: bool) -> ApiError:
    if isinstance(error, ArenoError | EngineService.Stopped):  # we worded these
        is_refusal = isinstance(error, ArenoError) and not has_begun
        return ApiError(quoted_error(str(error)), status=400 if is_refusal else 500)
    return ApiError(f"The server failed: {type(error).__name__}", status=500)
