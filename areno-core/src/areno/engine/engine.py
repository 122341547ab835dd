"""Runs the scheduler's plans on the model. Nothing here waits: submit, step, read the events."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from areno.engine.request import Decode, Request, Steering
from areno.engine.sampler import Odds, allowed_set, sample
from areno.engine.scheduler import Plan, Scheduler, Stream
from areno.errors import ArenoError
from areno.forest import Forest, Visibility, merge
from areno.nn.cache import Cache
from areno.nn.decoder import Decoder
from areno.sequences import Draw, RolloutSequence, SamplingParams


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
        scheduler: Scheduler,
        eos_ids: frozenset[int] = frozenset(),
        decode: Decode | None = None,
    ) -> None:
        self.model = model
        self.scheduler = scheduler
        self.weight_version = 0
        self.computed_tokens = 0
        self._eos_ids = eos_ids
        self._decode = decode
        self._cache: Cache | None = None
        self._requests: dict[int, Request] = {}
        self._ids = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    @property
    def longest_sequence(self) -> int:
        return min(self.model.config.context_len, self._slots + 1)

    @property
    def _slots(self) -> int:
        return self.scheduler.pool.capacity * self.scheduler.pool.page_size

    def submit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        steering: Steering | None = None,
        top_logprobs: int | None = None,
    ) -> int:
        max_length = self._max_length(prompt, params)
        self.model.check_tokens(prompt)
        if params.stop and self._decode is None:
            raise ArenoError("Stop strings need a tokenizer, and this checkpoint has none.")
        stream = Stream(next(self._ids), list(prompt))
        self._requests[stream.id] = Request(
            stream, params, max_length, self._eos_ids, self._decode, steering, top_logprobs
        )
        self.scheduler.add(stream)
        return stream.id

    def abort(self, request_id: int) -> None:
        """Frees a request's pages. One that has already ended is ignored."""
        if request := self._requests.pop(request_id, None):
            self.scheduler.remove(request.stream)

    def drop_cache(self) -> None:
        """Gives the cache's memory back. Running requests prefill again."""
        self.scheduler.restart()
        self._cache = None

    def publish(self) -> None:
        """Call when the weights have changed: cached state belongs to one version of them."""
        self.drop_cache()
        self.weight_version += 1

    @torch.inference_mode()
    def step(self) -> list[TokenEvent]:
        """One forward pass, and an event for each token that it sampled."""
        plan = self.scheduler.plan()
        if not plan.chunks:
            return []
        try:
            logits = self._execute(plan)
        except BaseException:
            self.drop_cache()  # the plan's pages are listed as filled, and are not
            raise
        self.scheduler.commit()

        requests = [self._requests[chunk.request_id] for chunk in plan.chunks if chunk.samples]
        if not requests:
            return []
        own = {
            r: row.log_softmax(0)
            for r, row in zip(requests, logits, strict=True)
            if r.top_logprobs is not None
        }
        masked = [r.steering and r.steering.adjust(logits[row]) for row, r in enumerate(requests)]
        forced = [
            bool(m) and int((logits[row] > -torch.inf).sum()) == 1 for row, m in enumerate(masked)
        ]
        uniforms = [request.random.random() for request in requests]
        picks = sample(logits, [request.params for request in requests], uniforms)
        events = []
        for row, (request, (token, logprob, kept)) in enumerate(zip(requests, picks, strict=True)):
            draw = Draw(
                temperature=request.params.logprob_temperature,
                kept=allowed_set(logits[row]) if masked[row] else kept,
                weight_version=self.weight_version,
                forced=forced[row],
            )
            if ended := request.append(token, logprob, draw):
                self.abort(request.stream.id)
            count, stream = request.top_logprobs, request.stream
            odds = None if count is None else Odds.of(own[request], token, count)
            result = request.output if ended else None
            events.append(
                TokenEvent(stream.id, token, logprob, draw, odds, stream.cached or 0, result)
            )
        return events

    @torch.inference_mode()
    def prompt_odds(self, prompt: Sequence[int], count: int) -> list[Odds]:
        """Of each token after the first. It runs beside the cache, whose pages hold no logits."""
        self.model.check_tokens(prompt)
        hidden = self.model(merge([list(prompt)])[0])[:-1]
        rows = (row for part in hidden.split(64) for row in self.model.logits(part).log_softmax(1))
        return [Odds.of(row, token, count) for row, token in zip(rows, prompt[1:], strict=True)]

    def _execute(self, plan: Plan) -> Tensor:
        """Logits [chunks that sample, vocab]."""
        if self._cache is None:
            self._cache = Cache(self.model, self._slots)
        if plan.copies:
            self._cache.copy(*zip(*plan.copies, strict=True))
        chunks = plan.chunks
        forest = Forest(
            torch.tensor([token for chunk in chunks for token in chunk.tokens]),
            torch.tensor([c.position + i for c in chunks for i in range(len(c.tokens))]),
            [None] * len(chunks),
            Visibility.of([len(c.tokens) for c in chunks], [c.context for c in chunks]),
            torch.tensor([slot for chunk in chunks for slot in chunk.slots]),
        )
        self.computed_tokens += len(forest)
        last_tokens = forest.visibility.token_offsets[1:] - 1
        wanted = last_tokens[torch.tensor([chunk.samples for chunk in chunks])]
        return self.model.logits(self.model(forest, self._cache)[wanted])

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
