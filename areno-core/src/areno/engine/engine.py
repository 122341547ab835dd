"""Runs the scheduler's plans on the model. Nothing here waits: submit, step, read the events."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from areno.engine.request import Decode, Request
from areno.engine.sampler import sample
from areno.engine.scheduler import Plan, Scheduler, Stream
from areno.errors import ArenoError
from areno.forest import Forest, Visibility
from areno.nn.cache import Cache
from areno.nn.decoder import Decoder
from areno.sequences import Draw, RolloutSequence, SamplingParams


@dataclass(frozen=True)
class TokenEvent:
    request_id: int
    token: int
    logprob: float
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
    def _slots(self) -> int:
        return self.scheduler.pool.capacity * self.scheduler.pool.page_size

    def submit(self, prompt: Sequence[int], params: SamplingParams) -> int:
        max_length = self._max_length(prompt, params)
        self.model.check_tokens(prompt)
        if params.stop and self._decode is None:
            raise ArenoError("Stop strings need a tokenizer, and this checkpoint has none.")
        stream = Stream(next(self._ids), list(prompt))
        self._requests[stream.id] = Request(stream, params, max_length, self._eos_ids, self._decode)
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
        uniforms = [request.random.random() for request in requests]
        picks = sample(logits, [request.params for request in requests], uniforms)
        events = []
        for request, (token, logprob, kept) in zip(requests, picks, strict=True):
            temperature = request.params.logprob_temperature
            draw = Draw(temperature=temperature, kept=kept, weight_version=self.weight_version)
            if ended := request.append(token, logprob, draw):
                self.abort(request.stream.id)
            result = request.output if ended else None
            events.append(TokenEvent(request.stream.id, token, logprob, result))
        return events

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
