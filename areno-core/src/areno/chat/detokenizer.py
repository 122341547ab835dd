"""This module turns a reply's tokens into text as they come, with tokenizers' `DecodeStream`."""

from tokenizers.decoders import DecodeStream

from areno_serve.decoding.vocabulary import Vocabulary

_REPLACEMENT = "\ufffd"


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, continues_text: bool) -> None:
        """Starts a text. Unless `continues_text`, SentencePiece drops its first word's space."""
        self._tokenizer, self._lead = vocabulary.backend, vocabulary.plain_letter
        self._bytes_of = vocabulary.bytes_of
        self._stream = DecodeStream(self._lead if continues_text else None, False)
        self._held: list[int] = []  # these tokens end inside a character

    def add(self, token: int) -> str:
        """Returns the text that is new with `token`, which is none until a character is whole."""
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # a stray byte has spoilt those before it, and the error has no type
            return self.flush()
        if not text:
            return ""
        if _REPLACEMENT in text:
            return self.flush()
        self._held = []
        return text

    def flush(self) -> str:
        """Returns the held tokens' text, with a replacement character for each invalid stretch."""
        held, self._held = self._held, []
        self._stream = DecodeStream(self._lead, False)
        text: str = self._tokenizer.decode(held, skip_special_tokens=False)
        if _REPLACEMENT not in text:
            return text
        # SentencePiece's decoder gives up on a whole run of byte tokens if one of them is invalid.
        return b"".join(map(self._bytes_of, held)).decode(errors="replace")
