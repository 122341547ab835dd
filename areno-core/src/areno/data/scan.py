"""The scan: one pass over every row, with no tokenizer, that finds faulty and unusual rows."""

import re
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from areno.base.errors import ArenoError
from areno.data.image_columns import VISUAL_COLUMNS, column_of, kinds_shown
from areno.data.layouts import ColumnMapper, is_chat, template_options_of, uses_tools
from areno.data.rows import CHAT_KEYS, ROW_ERRORS, Row, Rows, SkipRow, check_size

_MOST_SHAPES = 256
# Faulty rows are skipped up to this share of a file, or this count in a short file.
_TOLERATED_SHARE, _TOLERATED_ROWS = 0.1, 3
_VISUAL_KEYS = [key for keys in VISUAL_COLUMNS.values() for key in keys]
_ADDRESS = re.compile(r" at 0x\w+")  # in the text of an object such as an image
# Keys that can hold a row's prompt. The first that a row has is used.
_QUESTION_KEYS = ("prompt", "text", "chosen", "input_ids")


@dataclass(frozen=True)
class Fault:
    """The reason why a row is skipped."""

    place: str
    cause: str
    is_deliberate: bool = False

    @classmethod
    def of(cls, error: Exception, place: str) -> Self:
        return cls(place, str(error).removeprefix(f"{place}: "), isinstance(error, SkipRow))

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


def refuse_many(name: str, faults: Collection[Fault], among: int) -> None:
    """Raises if so many of `among` rows are faulty that the file is probably being misread."""
    counted = faults if len(faults) == among else [f for f in faults if not f.is_deliberate]
    if len(counted) > min(max(_TOLERATED_ROWS, _TOLERATED_SHARE * among), among / 2):
        usual = Counter(fault.cause for fault in counted).most_common(1)[0][0]
        first = next(fault for fault in counted if fault.cause == usual)
        count = f"\n{len(counted)} of the {among} rows tried in {name} cannot be used."
        raise ArenoError(f"{first}{count if among > 1 else ''}")


class Scan:
    def __init__(self, rows: Rows, columns: ColumnMapper, check: Callable[[Row], None]) -> None:
        self.rows = rows
        self.checksum = 0
        self.faults: dict[int, Fault] = {}
        self.columns: set[str] = set()  # with our keys
        self.uses_tools = self.has_videos = False
        self.questions = array("q", bytes(8 * len(rows)))  # a hash for each row, or 0
        self.sizes = array("q", bytes(8 * len(rows)))  # in characters
        self._shapes: dict[Hashable, int] = {}
        unread = iter(rows)
        for index in range(len(rows)):
            try:
                self.sizes[index] = self._add_to_checksum(written := next(unread))
                check(row := columns(written))
                self._note(index, row)
            except ROW_ERRORS as error:
                self.faults[index] = Fault.of(error, rows.place(index))
        columns.refuse_absent()

    @property
    def unusual(self) -> Collection[int]:
        """Returns the first row of each shape. A sample of the rows would miss the rare ones."""
        return self._shapes.values()

    def faults_among(self, indices: Iterable[int]) -> dict[int, Fault]:
        return {i: self.faults[i] for i in indices if i in self.faults} if self.faults else {}

    def _add_to_checksum(self, written: Row) -> int:
        check_size(written)
        text = repr(written)
        text = _ADDRESS.sub("", text) if " at 0x" in text else text
        self.checksum = zlib.crc32(text.encode(), self.checksum)
        return len(text)

    def _note(self, index: int, row: Row) -> None:
        turns = (turn for key in CHAT_KEYS if is_chat(row.get(key)) for turn in row[key])
        shape: tuple[Any, ...] = (
            *(
                (key, type(value), isinstance(value, str) and not value)
                for key, value in row.items()
            ),
            *template_options_of(row),
            frozenset((turn["role"], *turn) for turn in turns),
        )
        if shape not in self._shapes:
            self.columns |= row.keys()
            if len(self._shapes) < _MOST_SHAPES:
                self._shapes[shape] = index
        self.uses_tools = self.uses_tools or uses_tools(row)
        self.has_videos = (
            self.has_videos or bool(column_of(row, "video")) or "video" in kinds_shown(row)
        )
        if question := _question(row):
            self.questions[index] = hash(repr([question, *map(row.get, _VISUAL_KEYS)]))


def _question(row: Row) -> Any:
    """Returns what a row asks. It is the same for a text, and for a chat of that one turn."""
    if not (key := next(filter(row.get, _QUESTION_KEYS), None)):
        return None
    if not is_chat(question := row[key]):
        return question
    if key == "chosen":  # a pair of whole chats, which end with their replies
        question = question[:-1]
    is_one_turn = [turn["role"] for turn in question] == ["user"]
    return question[0].get("content") if is_one_turn else question
