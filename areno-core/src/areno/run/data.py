"""Dataset files, and the batches of examples that a run takes from them."""

import json
import random
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from areno.errors import ArenoError
from areno.run.rows import Row
from areno.run.text import read_text
from areno.sequences import TrainSequence

_SURROGATE_ESCAPE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)


@dataclass(frozen=True)
class Example:
    row: Row
    place: str  # its file and line, for messages
    sequences: list[TrainSequence]  # as the algorithm encoded the row

    @property
    def prompt_tokens(self) -> list[int]:
        return self.sequences[0].tokens


def read_rows(path: Path) -> list[tuple[str, Row]]:
    """Each row of a JSON Lines file or a JSON array, after its place in the file."""
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".arrow", ".xlsx") and path.exists():
        raise ArenoError(f"{path}: datasets are read from JSONL or JSON. Convert it to JSONL.")
    text = read_text(path, "dataset")
    if text.lstrip().startswith("["):
        rows = [(f"{path}, row {n}", row) for n, row in enumerate(_parse(text, path, 1), 1)]
    else:
        lines = enumerate(text.split("\n"), 1)
        rows = [(f"{path}, line {n}", _parse(line, path, n)) for n, line in lines if line.strip()]
    if not rows:
        raise ArenoError(f"The dataset {path} has no rows.")
    for place, row in rows:
        if not isinstance(row, dict):
            raise ArenoError(f'{place}: a row must be an object, like {{"prompt": "..."}}.')
    return rows


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        content = json.loads(text)
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(content, ensure_ascii=False).encode()
        return content
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        line = first_line + text.count("\n", 0, max(0, text.lower().find(half.strip("'"))))
        raise ArenoError(f"{path}, line {line}: {half} is half a character. Remove it.") from error
    except json.JSONDecodeError as error:
        raise ArenoError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column "
            f"{error.colno}). Give one object on each line, or one array of objects."
        ) from error
    except (RecursionError, ValueError) as error:
        raise ArenoError(f"{path}, line {first_line}: cannot be read: {error}") from error


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ArenoError(f"{place}: {error}") from error


class Dataset:
    """Rows are tokenised as they are reached, so a large file starts at once."""

    def __init__(
        self,
        path: Path,
        rows: list[tuple[str, Row]],
        encode: Callable[[Row], list[TrainSequence]],
        limit: int,
        limit_flag: str,
    ) -> None:
        self.path = path
        self.limit = limit
        self.limit_flag = limit_flag
        self.too_long: set[int] = set()
        self._rows = rows
        self._encode = encode

    def __len__(self) -> int:
        """The rows not yet known to be too long."""
        return len(self._rows) - len(self.too_long)

    def __iter__(self) -> Iterator[Example]:
        return self._examples(range(len(self._rows)))

    def batches(self, size: int, shuffle: random.Random | None) -> Iterator[list[Example]]:
        """One epoch. Its last batch may be short."""
        order = list(range(len(self._rows)))
        if shuffle:
            shuffle.shuffle(order)
        examples = self._examples(order)
        while batch := list(islice(examples, size)):
            yield batch

    def _examples(self, order: Iterable[int]) -> Iterator[Example]:
        for index in order:
            place, row = self._rows[index]
            with blaming(place):
                sequences = self._encode(row)
            # Never cut short: that could remove every token there is to train.
            if all(len(sequence.tokens) <= self.limit for sequence in sequences):
                yield Example(row, place, sequences)
            else:
                self.too_long.add(index)
        if not len(self):
            raise ArenoError(
                f"Every row of {self.path} is longer than {self.limit} tokens. Raise "
                f"{self.limit_flag}, or shorten them."
            )


class Feed:
    """Batches in order, with a look at whether another follows."""

    def __init__(self, batches: Iterator[list[Example]]) -> None:
        self._batches = batches
        self._next = next(batches, [])

    def __bool__(self) -> bool:
        return bool(self._next)

    def take(self) -> list[Example]:
        """Empty once the data has run out."""
        batch, self._next = self._next, next(self._batches, [])
        return batch
