"""A limit on the tokens of a reply's reasoning."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from areno_serve.decoding.vocabulary import Vocabulary


@dataclass
class ThinkingBudget:
    """Forces the marker that ends the reasoning, once the budget is spent.

    A forced token is the only one allowed, so the sampler marks it and it is never trained. Every
    other token is drawn from the model's own distribution.
    """

    tokens_left: int
    markers: tuple[str, str]
    end_tokens: list[int]
    vocabulary: Vocabulary
    is_thinking: bool
    may_reopen: bool  # if not, reasoning can start only at the start of the reply
    _text: bytes = b""  # the part of the reply that may hold the awaited marker
    _is_over: bool = False
    _forced: int = 0  # tokens of the end marker so far

    def fresh(self) -> "ThinkingBudget":
        return replace(self)

    def adjust(self, logits: Tensor) -> bool:
        if not self.is_thinking or self.tokens_left > 0:
            return False
        logits.fill_(-torch.inf)
        logits[self.end_tokens[self._forced]] = 0
        return True

    def accept(self, token: int) -> None:
        if self._is_over:
            return
        # A marker may be several tokens, and have several spellings, so this compares text.
        self._text += self.vocabulary.bytes_of(token)
        start, end = (marker.encode() for marker in self.markers)
        if self.is_thinking:
            self._forced += self.tokens_left <= 0
            self.tokens_left -= 1
            if end in self._text or self._forced == len(self.end_tokens):
                self.is_thinking, self._is_over = False, not self.may_reopen
                self._text, self._forced = b"", 0
            self._text = self._text[-len(end) :]
        elif self.may_reopen:
            self.is_thinking, self._text = start in self._text, self._text[-len(start) :]
        else:
            self._text = self._text.lstrip()
            self.is_thinking = self._text.startswith(start)
            self._is_over = not (self.is_thinking or start.startswith(self._text))
