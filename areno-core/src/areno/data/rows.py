"""A dataset's rows, their size limits, and the checks that need no tokenizer."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from areno.base.errors import ArenoError
from areno.chat.chat import TooLong
from areno.chat.nesting import levels
from areno.plugins.registry import installed

Row = dict[str, Any]

REPLY_KEYS = ("response", "chosen", "rejected")
CHAT_KEYS = ("prompt", "messages", *REPLY_KEYS)
MAX_ROW_CHARACTERS = 16_000_000
# Errors that a row's values can cause. The row is then skipped as faulty.
ROW_ERRORS = (ValueError, TypeError, ArithmeticError, RecursionError)


class SkipRow(ArenoError):
    """An algorithm raises this for a row that is well formed, but is not to be trained on. The run
    counts such rows, and goes on however many there are."""


class Rows(Sequence[Row]):
    """A sequence of rows that knows each row's file and line. Rows are parsed on access."""

    @abstractmethod
    def row(self, index: int) -> Row: ...

    @abstractmethod
    def place(self, index: int) -> str:
        """Returns the row's file and line, for messages."""

    def folder(self, index: int) -> Path:
        """Returns the folder that is searched first for the files that the row names."""
        file = Path(self.place(index).rpartition(", ")[0])
        return file if file.is_dir() else file.parent

    def is_padded(self, index: int) -> bool:
        """Returns whether the format pads the row's objects with null fields, as Arrow does."""
        return False

    def __iter__(self) -> Iterator[Row]:
        """Returns an iterator that goes on to the next row after one has raised."""
        return map(self.row, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return self.row(range(len(self))[key]) if isinstance(key, int) else self._as_dataset[key]

    def __getattr__(self, name: str) -> Any:
        """Delegates to a `datasets.Dataset`, since loaders expect `map`, `filter` and the rest."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._as_dataset, name)

    @cached_property
    def _as_dataset(self) -> Any:
        return datasets_reader("Using rows as a datasets.Dataset").as_dataset(self)


def datasets_reader(needed_by: str) -> Any:
    """Returns areno-data's module for folders, hub datasets, and the objects of
    `datasets` and pandas. Its entry in `areno_readers` is internal."""
    if "datasets" not in (registry := installed()).names("readers"):
        missing = registry.explain_missing("readers", "datasets")
        raise ArenoError(f"{needed_by} needs a plugin. {missing}")
    return registry.load("readers", "datasets")


class Listed(Rows):
    """The rows of a list, or of any object with a length and an index."""

    def __init__(self, name: str, rows: Any) -> None:
        self._name, self._rows = name, rows

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, index: int) -> Row:
        try:
            row = self._rows[index]
        except (*ROW_ERRORS, OSError) as error:  # such as a broken image, or a date out of range
            raise ArenoError(f"{self.place(index)}: cannot be read: {error}") from error
        if not isinstance(row, Mapping):
            raise ArenoError(
                f'{self.place(index)}: a row must be a dict, like {{"prompt": "..."}}.'
            )
        return dict(row)

    def place(self, index: int) -> str:
        return f"{self._name}, row {index + 1}"


class Joined(Rows):
    """Several datasets, one after another."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Row]:
        return chain.from_iterable(self._parts)

    def row(self, index: int) -> Row:
        part, within = self._locate(index)
        return part.row(within)

    def place(self, index: int) -> str:
        part, within = self._locate(index)
        return part.place(within)

    def folder(self, index: int) -> Path:
        part, within = self._locate(index)
        return part.folder(within)

    def is_padded(self, index: int) -> bool:
        part, within = self._locate(index)
        return part.is_padded(within)

    def _locate(self, index: int) -> tuple[Rows, int]:
        number = bisect_right(self._starts, index) - 1
        return self._parts[number], index - self._starts[number]


class Head(Joined):
    """The first `count` rows of a dataset."""

    def __init__(self, rows: Rows, count: int) -> None:
        self._parts, self._starts = [rows], [0, min(count, len(rows))]

    def __iter__(self) -> Iterator[Row]:
        return Rows.__iter__(self)


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except ROW_ERRORS as error:
        kind = type(error) if isinstance(error, SkipRow | TooLong) else ArenoError
        raise kind(f"{place}: {error}") from error


def check_size(row: Row) -> None:
    characters = 0
    for level in levels(row, "the row"):
        characters += sum([len(value) if isinstance(value, str) else 1 for value in level])
        if characters > MAX_ROW_CHARACTERS:
            raise ArenoError(f"the row has over {MAX_ROW_CHARACTERS:,} characters. Split it.")


def check_text_or_chat(row: Row, key: str) -> None:
    if key not in row:
        found = ", ".join(map(repr, row))[:1000] or "none"
        raise ArenoError(f"no '{key}' key. Name one of its keys ({found}) with --{key}-key.")
    value = row[key]
    if value is None or (isinstance(value, str | list) and not str(value or "").strip()):
        raise ArenoError(f"'{key}' is empty. It must be non-empty text, or messages.")
    if not (all(map(_is_message, value)) if isinstance(value, list) else isinstance(value, str)):
        raise ArenoError(f"'{key}' must be non-empty text, or messages with 'role' and 'content'.")


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))
