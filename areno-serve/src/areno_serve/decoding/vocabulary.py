"""The bytes of each token, for log-probs and for grammars."""

import re
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

from areno.plugin import Chat
from areno_serve.errors import ApiError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Vocabulary:
    def __init__(self, chat: Chat, size: int) -> None:
        self.size, self.eos_ids = size, chat.eos_ids
        self._tokenizer: Any = chat.tokenizer
        added = self._tokenizer.added_tokens_decoder
        self.added = {token.content: index for index, token in added.items() if index < size}
        self.special = {index for index, token in added.items() if token.special}
        # A reply's text lacks these by default. The frame is the template's, and not the model's.
        frame = self.special.intersection(map(self.added.get, chat.chat_template.reply_frame))
        self.unshown = {*self.eos_ids, self._tokenizer.pad_token_id, *frame}
        self._byte_level = "ByteLevel" in repr(self._tokenizer.backend_tokenizer.decoder)
        self.encode = chat.encode
        self.detokenizer = partial(chat.detokenizer, bytes_of=self.bytes_of)

    def check(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < self.size:
                raise ApiError(f"Token {token} is not in the vocabulary.", param)

    def bytes_of(self, token: int) -> bytes:
        name: str = self._tokenizer.convert_ids_to_tokens(token) or ""  # padded ids have no name
        if name in self.added:
            return name.encode()
        if self._byte_level:
            return bytes(_BYTE_OF[character] for character in name)
        byte = _BYTE_TOKEN.fullmatch(name)
        return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="backslashreplace")

    @cached_property
    def line_breaks(self) -> list[int]:
        spelt = (self._tokenizer.encode(text, add_special_tokens=False) for text in ("\n", "\n\n"))
        return sorted({tokens[-1] for tokens in spelt})

    @cached_property
    def for_grammars(self) -> Any:
        from llguidance.hf import from_tokenizer

        return from_tokenizer(
            self._tokenizer, max(self.size, len(self._tokenizer)), sorted(self.eos_ids)
        )
