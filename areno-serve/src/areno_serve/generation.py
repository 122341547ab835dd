"""This module turns the engine's tokens into deltas. A whole reply is the sum of its deltas."""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from functools import partial

from torch import Tensor

from areno.internal import RequestOutput
from areno.plugin import ArenoError, SamplingParams
from areno_serve.bodies import Body
from areno_serve.callers import Caller
from areno_serve.choice import Choice, Delta
from areno_serve.errors import ApiError
from areno_serve.grammars import Constraint
from areno_serve.model import PreparedPrompt


class _RequestLogitsProcessor:
    def __init__(self, body: Body, constraint: Constraint | None) -> None:
        self._body, self._constraint = body, constraint
        self._counts: Counter[int] = Counter()

    def adjust(self, logits: Tensor) -> bool:
        body = self._body
        shifts = defaultdict(float, body.logit_bias)
        if body.presence_penalty or body.frequency_penalty:
            for token, count in self._counts.items():
                shifts[token] -= body.presence_penalty + count * body.frequency_penalty
        if shifts:
            logits[list(shifts)] += logits.new_tensor(list(shifts.values()))
        return bool(self._constraint and self._constraint.adjust(logits))

    def accept(self, token: int) -> None:
        self._counts[token] += 1
        if self._constraint:
            self._constraint.accept(token)


class Generation:
    """A `Generation` samples `n` choices for each prompt of one request.

    The constructor makes every check, so a bad request fails before the reply's first byte.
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
        self.choices: list[Choice] = []
        self._requests: list[tuple[SamplingParams, _RequestLogitsProcessor | None]] = []
        vocabulary = caller.model.vocabulary
        if strange := [token for token in body.logit_bias if not 0 <= token < vocabulary.size]:
            raise ApiError(f"Token {strange[0]} is not in the vocabulary.", "logit_bias")
        for prompt in prompts:
            honoured, params = caller.sampling(body, max_tokens, prompt)
            if prompt.constraint and params.ignore_eos:
                raise ApiError("'ignore_eos' cannot go with a constrained reply.", "ignore_eos")
            seeds = random.Random(None if params.seed is None else str(params.seed))
            for _ in range(n):
                self.choices.append(
                    choice := Choice(len(self.choices), prompt, honoured, vocabulary)
                )
                shifted = (
                    honoured.logit_bias or honoured.presence_penalty or honoured.frequency_penalty
                )
                logits_processor = (
                    _RequestLogitsProcessor(honoured, choice.constraint)
                    if shifted or choice.constraint
                    else None
                )
                self._requests.append(
                    (params.model_copy(update={"seed": seeds.getrandbits(64)}), logits_processor)
                )

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        loop, service = asyncio.get_running_loop(), self.caller.model.service
        arrived: asyncio.Queue[tuple[Choice, RequestOutput | Exception]] = asyncio.Queue()

        def listener(choice: Choice, event: RequestOutput | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.put_nowait, (choice, event))

        aborts = {
            choice: service.submit(
                choice.prompt.tokens,
                params,
                partial(listener, choice),
                logits_processor,
                self._top_logprobs,
                choice.prompt.affinity_key,
            )
            for choice, (params, logits_processor) in zip(self.choices, self._requests, strict=True)
        }
        try:
            while aborts:
                choice, event = await arrived.get()
                if choice not in aborts:
                    continue  # this token was sampled before the abort reached the engine
                if isinstance(event, Exception):
                    status = 400 if isinstance(event, ArenoError) and not choice.events else 500
                    raise ApiError(str(event), status=status) from event
                if (delta := choice.take(event)).finish_reason:
                    aborts.pop(choice)()
                    self.caller.finished(choice)
                yield delta
        finally:
            for abort in aborts.values():
                abort()

    def token_counts(self) -> tuple[int, int, int, int]:
        """Counts the prompt, cached, generated and reasoning tokens, in that order.

        Cached tokens are part of the prompt's, and reasoning tokens are part of the generated.
        """
        firsts = self.choices[:: len(self.choices) // len(self.prompts)]
        return (
            sum(len(choice.prompt.tokens) for choice in firsts),
            sum(choice.events[0].cached_tokens for choice in firsts if choice.events),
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
