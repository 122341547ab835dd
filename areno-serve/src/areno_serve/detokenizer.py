"""This module turns a reply's tokens into text as they come, with tokenizers' `DecodeStream`."""

from tokenizers.decoders import DecodeStream

from areno_serve.vocabulary import Vocabulary


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, continues_text: bool) -> None:
        """Starts a text. Unless `continues_text`, SentencePiece drops its first word's space."""
        self._tokenizer, self._lead = vocabulary.backend, vocabulary.plain_letter
        self._stream = DecodeStream(self._lead if continues_text else None, False)
        self._held: list[int] = []  # these tokens end inside a character

    def add(self, token: int) -> str:
        """Returns the text that is new with `token`, which is none until a character is whole."""
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # a stray byte spoilt the held ones; tokenizers has no error type
            return self.flush()
        if text:
            self._held = []
        return text or ""

    def flush(self) -> str:
        """Returns the held tokens' text, with a replacement character for what is unfinished."""
        held, self._held = self._held, []
        self._stream = DecodeStream(self._lead, False)
        return str(self._tokenizer.decode(held, skip_special_tokens=False))
