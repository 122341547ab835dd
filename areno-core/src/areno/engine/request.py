"""A request is one generation in progress. It has its own RNG, output and stop conditions."""

import random
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from areno.batch.sequences import FinishReason, RolloutSequence, SamplingParams
from areno.engine.sampler import SamplerOutput, SamplingMetadata
from areno.engine.scheduler import SequenceState

# (tokens, skip special tokens) -> text
Decode = Callable[[Sequence[int], bool], str]


class LogitsProcessor(Protocol):
    """A logits processor changes one request's distribution at each token. It must not raise."""

    def adjust(self, logits: Tensor) -> bool:
        """Adds to `logits` [vocab] in place, and returns whether it ruled any token out."""

    def accept(self, token: int) -> None: ...


class Request:
    def __init__(
        self,
        sequence: SequenceState,
        params: SamplingParams,
        max_length: int,
        eos_ids: frozenset[int],
        decode: Decode | None,
        logits_processor: LogitsProcessor | None = None,
        top_logprobs: int | None = None,
    ) -> None:
        self.logits_processor, self.top_logprobs = logits_processor, top_logprobs
        self.sequence = sequence
        self.params = params
        self._random = random.Random(params.seed)
        # These are for the next two tokens. They are fixed, so a retried pass samples the same.
        self._uniforms = self._random.random(), self._random.random()
        self.output = RolloutSequence()
        self.max_length = max_length
        self._stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_ids)}
        self._decode = decode

    @property
    def can_sample_ahead(self) -> bool:
        """Returns whether the token after the next can be planned before the next is known."""
        return not self.logits_processor and len(self.sequence.tokens) + 1 < self.max_length

    def sampling_metadata(
        self, vocab_size: int, weight_version: int, with_routes: bool, is_ahead: bool
    ) -> SamplingMetadata:
        """Returns the sampling metadata of the next token, or with `is_ahead` the one after it.

        The logits processor runs here, so that it need not be sent to another rank.
        """
        processor = self.logits_processor
        bias = torch.zeros(vocab_size) if processor else None
        is_masked = bool(processor and bias is not None and processor.adjust(bias))
        routes = with_routes * (1 if self.output.draws or is_ahead else len(self.sequence.tokens))
        return SamplingMetadata(
            self.sequence.id,
            weight_version,
            self.params,
            self._uniforms[is_ahead],
            bias,
            is_masked,
            self.top_logprobs,
            routes,
        )

    def append(self, sampled: SamplerOutput) -> bool:
        """Adds a token that the sequence already has to the output. Returns True for the last."""
        token = sampled.token
        self._uniforms = self._uniforms[1], self._random.random()
        if self.logits_processor:
            self.logits_processor.accept(token)
        self.output.resp_tokens.append(token)
        self.output.resp_logprobs.append(sampled.logprob)
        self.output.draws.append(sampled.draw)
        if token in self._stop_ids or self._has_stop_string():
            self._finish("stop")
        elif len(self.sequence.tokens) >= self.max_length:
            self._finish("length")
        else:
            return False
        return True

    def _has_stop_string(self) -> bool:
        if not (self.params.stop and self._decode):
            return False
        # A token is at least a byte. One more, because decoders trim the first token's space.
        window = max(len(stop.encode()) for stop in self.params.stop) + 1
        tail = self._decode(self.output.resp_tokens[-window:], False)
        return any(stop in tail for stop in self.params.stop)

    def _finish(self, reason: FinishReason) -> None:
        """Ends the output. A stop string is cut from the text, but stays in the sampled tokens."""
        self.output.finish_reason = reason
        if self._decode:
            text = self._decode(self.output.resp_tokens, self.params.skip_special_tokens)
            ends = [text.index(stop) for stop in self.params.stop or () if stop in text]
            self.output.text = text[: min(ends, default=len(text))]
