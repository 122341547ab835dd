"""Cuts long plain text into chunks for continued pretraining. No text is dropped or repeated."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from areno.plugin import ArenoError, Chat, Row, Rows, TrainSequence
from areno_algos.encoding import encode_text

if TYPE_CHECKING:
    from areno.plugin import RowContext

# This key is true in a chunk that its document goes on after. It gets no end-of-text token.
GOES_ON = "areno_goes_on"
# Attention's time grows with the square of a chunk, so a longer context is filled only on request.
_LONGEST_BY_DEFAULT = 8192
# A small corpus gets shorter chunks, so that it has enough for a held-out set and several steps.
_FEWEST_CHUNKS, _SHORTEST_BY_DEFAULT = 32, 512
_CHARACTERS_A_TOKEN = 4
_MARKER_CHARACTERS = 32
_ADDED_TOKENS = 2  # the start and the end of a text
_BREAKS = (re.compile(r"(?<=\n)(?=[^\n])"), re.compile(r"(?<=\S)(?=\s)"))  # lines, then words


def plain_text(row: Row) -> str | None:
    """Returns a row's `text`, if that is what SFT trains on."""
    has_reply = "prompt" in row and any(row.get(key) is not None for key in ("response", "answer"))
    is_plain = isinstance(row.get("text"), str) and not has_reply and row.get("messages") is None
    return row["text"] if is_plain else None


def texts_of(rows: Rows, context: "RowContext", every: int = 1) -> Iterator[tuple[int, str]]:
    for index in range(0, len(rows), every):
        with suppress(ValueError, TypeError):  # the run's scan names a faulty row
            if text := plain_text(context.columns(rows[index])):
                yield index, text


def default_tokens(rows: Rows, context: "RowContext", longest: int) -> int:
    characters = [len(text) for _, text in texts_of(rows, context)]
    limit = min(longest, _LONGEST_BY_DEFAULT)

    def chunks(tokens: int) -> int:
        return sum(math.ceil(each / _CHARACTERS_A_TOKEN / tokens) for each in characters)

    while limit >= 2 * _SHORTEST_BY_DEFAULT and chunks(limit) < _FEWEST_CHUNKS:
        limit //= 2
    return limit


def cut(chat: Chat, text: str, limit: int) -> Iterator[tuple[int, int]]:
    """Yields the spans of chunks that each encode to at most `limit` tokens."""
    room, start = max(1, limit - _ADDED_TOKENS), 0
    while start < len(text):
        end = start + _fitting(chat, text, start, room)
        yield start, end
        start = end


def _fitting(chat: Chat, text: str, start: int, room: int) -> int:
    """Returns how many characters from `start` on fill `room` tokens, up to a nearby break."""
    if not chat.tokenizer.is_fast:
        raise ArenoError("Cutting a long text needs a checkpoint that has a tokenizer.json.")
    size = 5 * room
    while True:  # only a window is encoded, so that a text's time is linear in its length
        window = text[start : start + size]
        encoded = chat.tokenizer(
            window, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        if len(offsets := encoded["offset_mapping"]) > room:
            break
        if start + size >= len(text):
            return len(window)
        size *= 2
    end: int = offsets[room][0]
    for pattern in _BREAKS:
        if breaks := [*pattern.finditer(window, end - end // 10, end + 1)]:
            return max(1, breaks[-1].start())
    return max(1, end)


def encode_chunks(chat: Chat, text: str, goes_on: bool, may_cut: bool) -> list[TrainSequence]:
    """Encodes a text. It is cut again if it is too long for the context or for memory."""
    spans = [(0, len(text))]
    if may_cut and chat.token_limit and not _is_chat(chat, text):
        spans = _spans(chat, text, chat.token_limit)
    sequences = [
        TrainSequence(tokens=chat.encode_whole(text[start:end]))
        if goes_on or end < len(text)
        else encode_text(chat, text[start:end])
        for start, end in spans
    ]
    return [each for each in sequences if len(each.tokens) > 1] or sequences


def _is_chat(chat: Chat, text: str) -> bool:
    """A rendered chat is not cut, as a part of it would be a reply without its prompt. A document
    may quote the template's markers, but does not start with one."""
    return chat.chat_template.is_rendered(text[:_MARKER_CHARACTERS])


def _spans(chat: Chat, text: str, limit: int) -> list[tuple[int, int]]:
    is_short = len(text.encode(errors="replace")) + _ADDED_TOKENS < limit
    return [(0, len(text))] if is_short else [*cut(chat, text, limit)]


class ChunkedRows(Rows):
    """A dataset in which each long text is several rows."""

    def __init__(self, rows: Rows, context: "RowContext", limit: int) -> None:
        columns, chat = context.columns, context.chat
        self._rows, self._text_key = rows, columns.keys.get("text", "text")
        self._whole: dict[int, tuple[Row, str]] = {}  # a long row's other columns, and its text
        spans: dict[int, Sequence[tuple[int, int] | None]] = {}
        for index, text in texts_of(rows, context):
            own = [] if _is_chat(chat, text) else _spans(chat, text, limit)
            if len(own) > 1:
                spans[index] = [span for span in own if text[slice(*span)].strip()]
                written = rows[index]
                own_columns = columns.traced(written)[1]["text"]
                self._whole[index] = {k: written[k] for k in written if k not in own_columns}, text
        self._chunks = [(i, span) for i in range(len(rows)) for span in spans.get(i, [None])]
        self.cut_rows = len(spans)

    def __len__(self) -> int:
        return len(self._chunks)

    def row(self, index: int) -> Row:
        source, span = self._chunks[index]
        if not span:
            return self._rows.row(source)
        others, text = self._whole[source]
        is_last = index + 1 == len(self) or self._chunks[index + 1][0] != source
        return others | {self._text_key: text[slice(*span)], GOES_ON: not is_last}

    def place(self, index: int) -> str:
        source, span = self._chunks[index]
        return self._rows.place(source) + (f" from character {span[0] + 1}" if span else "")

    def folder(self, index: int) -> Path:
        return self._rows.folder(self._chunks[index][0])

    def is_padded(self, index: int) -> bool:
        return self._rows.is_padded(self._chunks[index][0])
