"""A request: one generation in progress, with its own RNG, output and stop conditions."""

import random
from array import array
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from areno.batch.sequences import Draw, FinishReason, RolloutSequence, SamplingParams
from areno.batch.tokens import ids_of
from areno.engine.sampler import SamplingMetadata, TopLogprobs
from areno.engine.scheduler import SharingPolicy
from areno.engine.sequence import SequenceState

# (tokens, skip special tokens, or with None only padding) -> text
Decode = Callable[[Sequence[int], bool | None], str]


class LogitsProcessor(Protocol):
    """A logits processor changes one request's distribution at each token. It must not raise."""

    def adjust(self, logits: Tensor) -> bool:
        """Adds to `logits` [vocab] in place, and returns whether it ruled any token out."""

    def accept(self, token: int) -> None: ...

    def fork(self) -> "LogitsProcessor":
        """Returns a copy that goes on by itself."""


@dataclass(slots=True)
class RequestOutput:
    """One token of a request. A request that does not stream reports only its last."""

    request_id: int
    token: int
    logprob: float
    draw: Draw
    top_logprobs: TopLogprobs | None
    cached_tokens: int  # of the request's prompt
    result: RolloutSequence | None  # the whole response, set only with its last token
    # For a request that scores its prompt, these are the log-probs of each token after the first.
    prompt_logprobs: Sequence[TopLogprobs] = ()


@dataclass(frozen=True)
class NewRequest:
    """A request that has been checked and numbered, and may be sent to any replica."""

    id: int
    prompt: Sequence[int]
    params: SamplingParams
    max_length: int
    streams: bool = True  # if not, the request has one output, with its last token
    logits_processor: LogitsProcessor | None = None
    # Training could not score a token that was drawn under either of these two.
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    top_logprobs: int | None = None
    scores_top: int | None = None  # report the prompt's log-probs, with this many top tokens
    client: Hashable = None
    policy: SharingPolicy | None = None  # how different clients share the scheduler from now on
    adapter: int = 0  # among those that the model serves at once
    eos_ids: frozenset[int] | None = None  # if that adapter's chat ends its turns otherwise


class Request:
    def __init__(self, new: NewRequest, eos_ids: frozenset[int], decode: Decode | None) -> None:
        self.sequence = SequenceState(
            new.id, [*new.prompt], new.client, new.adapter, scores_top=new.scores_top
        )
        eos_ids = new.eos_ids or eos_ids
        self.params = params = new.params
        self.max_length, self.top_logprobs = new.max_length, new.top_logprobs
        self.logits_processor = new.logits_processor
        self.min_p, self.repetition_penalty = new.min_p, new.repetition_penalty
        self.temperature = params.logprob_temperature
        self.is_greedy, self.truncates = params.is_greedy, params.truncates
        self._random = random.Random(params.seed)
        # Each position has its random number, so a retried pass or a draft samples the same.
        self._uniforms: deque[float] = deque()
        self.drafted: tuple[int, ...] = ()
        self.logprobs = array("d")
        self._draws: list[Draw] = []
        self._plain_draw = Draw(temperature=self.temperature)  # a weight version's tokens share it
        self._stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_ids)}
        self._decode, self._streams, self._eos_ids = decode, new.streams, eos_ids
        self._prompt_logprobs: list[TopLogprobs] = []
        # The next token's settings depend on the last token, so no pass can be planned ahead.
        self.needs_last_token = bool(new.logits_processor) or self.repetition_penalty != 1

    def uniform(self, ahead: int = 0) -> float:
        """Returns the random number of the next token, or of the one that many after it."""
        while len(self._uniforms) <= len(self.drafted) + ahead:
            self._uniforms.append(self._random.random())
        return self._uniforms[len(self.drafted) + ahead]

    def after(self, token: int, vocab_size: int) -> "Request | None":
        """Returns a copy that says how to sample once `token` has been sampled, or None if no token
        could follow that one."""
        is_last = len(self.sequence.tokens) + len(self.drafted) + 1 >= self.max_length
        if is_last or token in self._stop_ids or not 0 <= token < vocab_size:
            return None
        later = copy(self)
        later.drafted = (*self.drafted, token)
        if processor := self.logits_processor:
            if processor.adjust(bias := torch.zeros(vocab_size)) and bias[token] == -torch.inf:
                return None
            later.logits_processor = processor.fork()
            later.logits_processor.accept(token)
        return later

    def add_prompt_logprobs(self, position: int, logprobs: list[TopLogprobs]) -> None:
        """Adds the log-probs of the tokens after `position`. A retried pass may repeat some."""
        self._prompt_logprobs[position:] = logprobs
        self.sequence.scored = len(self._prompt_logprobs)

    def append(
        self, token: int, logprob: float, version: int, draw: Draw | None, top: TopLogprobs | None
    ) -> RequestOutput | None:
        """Adds a sampled token. It has a `draw` only if more than a temperature shaped it."""
        if self._plain_draw.weight_version != version:
            self._plain_draw = Draw(temperature=self.temperature, weight_version=version)
        draw = draw or self._plain_draw
        self._uniforms.popleft()
        if self.logits_processor:
            self.logits_processor.accept(token)
        self.sequence.tokens.append(token)
        self.logprobs.append(logprob)
        self._draws.append(draw)
        if token in self._stop_ids or (self.params.stop and self._ends_in(self.params.stop)):
            result = self._result("stop")
        elif len(self.sequence.tokens) >= self.max_length:
            result = self._result("length")
        elif self._streams:
            result = None
        else:
            return None
        cached, scores = self.sequence.cached or 0, self._prompt_logprobs
        return RequestOutput(self.sequence.id, token, logprob, draw, top, cached, result, scores)

    def _ends_in(self, stops: Sequence[str]) -> bool:
        assert self._decode
        # A token is at least a byte. One more, because decoders trim the first token's space.
        window = min(max(len(stop.encode()) for stop in stops) + 1, len(self.logprobs))
        tail = self._decode(self.sequence.tokens[-window:], False)
        return any(stop in tail for stop in stops)

    def _text_of(self, tokens: list[int]) -> str:
        if not self._decode:
            return ""
        if "skip_special_tokens" in self.params.model_fields_set:
            return self._decode(tokens, self.params.skip_special_tokens)
        return self._decode([token for token in tokens if token not in self._eos_ids], None)

    def _result(self, reason: FinishReason) -> RolloutSequence:
        """Returns the response. A stop string is cut from the text, but stays in the tokens."""
        tokens = self.sequence.tokens[self.sequence.prompt_length :]
        text = self._text_of(tokens)
        ends = [text.index(stop) for stop in self.params.stop or () if stop in text]
        return RolloutSequence(
            resp_tokens=tokens,
            resp_logprobs=self.logprobs.tolist(),
            draws=self._draws,
            text=text[: min(ends, default=len(text))],
            finish_reason=reason,
        )


def sampling_metadata(
    requests: Sequence[Request],
    vocab_size: int,
    weight_version: int,
    with_routes: bool,
    is_ahead: bool,
) -> SamplingMetadata:
    """Says how to sample the next token of each request, or with `is_ahead` the one after it.

    The logits processors run here, so that they need not be sent to another rank.
    """
    metadata = SamplingMetadata(
        [each.temperature for each in requests],
        [each.uniform(is_ahead) for each in requests],
        weight_version,
    )
    for row, request in enumerate(requests):
        if request.is_greedy:
            metadata.greedy.append(row)
        elif request.truncates:
            metadata.truncated[row] = request.params
        if request.min_p:
            metadata.min_p[row] = request.min_p
        if request.repetition_penalty != 1:
            metadata.repeated[row] = (
                request.repetition_penalty,
                [*{*ids_of(request.sequence.tokens), *request.drafted}],
            )
        if request.top_logprobs is not None:
            metadata.top_logprobs[row] = request.top_logprobs
        if processor := request.logits_processor:
            metadata.biases[row] = torch.zeros(vocab_size)
            if processor.adjust(metadata.biases[row]):
                metadata.masked.append(row)
        if with_routes:  # the first token brings the prompt's routes too
            is_first = not (request.logprobs or is_ahead)
            metadata.routes.append(len(request.sequence.tokens) if is_first else 1)
    return metadata
