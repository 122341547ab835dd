"""Incremental detokenization: a reply's text, as its tokens arrive."""

from collections.abc import Callable
from typing import Any

_REPLACEMENT = "\ufffd"


class Detokenizer:
    def __init__(
        self, tokenizer: Any, continues_text: bool, bytes_of: Callable[[int], bytes] | None
    ) -> None:
        """Starts a text. Unless `continues_text`, SentencePiece drops its first word's space."""
        self._backend, self._bytes_of = getattr(tokenizer, "backend_tokenizer", tokenizer), bytes_of
        self._letter = tokenizer.encode("a", add_special_tokens=False)  # stands for earlier text
        self._follow(self._letter if continues_text else [])

    def add(self, token: int) -> str:
        """Returns the text that is new with `token`, which is none until a character is whole."""
        self._held.append(token)
        whole = self._decode(self._context + self._held)
        text = whole[len(self._shown) :]
        if not text or text.endswith(_REPLACEMENT):
            return ""
        if _REPLACEMENT in text or not whole.startswith(self._shown):  # a stray byte
            return self.flush()
        self._follow(self._held)
        return text

    def flush(self) -> str:
        """Returns the held tokens' text, with a replacement character for each invalid stretch."""
        text = self._decode(self._held)
        # SentencePiece's decoder gives up on a whole run of byte tokens if one of them is invalid.
        if _REPLACEMENT in text and self._bytes_of:
            text = b"".join(map(self._bytes_of, self._held)).decode(errors="replace")
        self._follow(self._letter)
        return text

    def _follow(self, context: list[int]) -> None:
        """Has the next tokens decoded after `context`, because a token's text depends on it."""
        self._context, self._shown = context, self._decode(context)
        self._held: list[int] = []  # tokens that end inside a character

    def _decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=False))
