"""This module turns a dataset's rows into the batches of examples that a run takes."""

import itertools
import random
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from areno.base.errors import ArenoError
from areno.batch.sequences import TrainSequence
from areno.chat.chat import Chat
from areno.data.image_columns import column_images, shows_images, with_images
from areno.data.layouts import ColumnMapper
from areno.data.plain_tools import tools_as_text, uses_tools
from areno.data.rows import Row, Rows, check_size, errors_at

# This many rows, evenly spaced over the dataset, are tokenised before the model loads.
PROBED_ROWS = 256
_ADDRESS = re.compile(r" at 0x\w+")  # in the text of an object such as an image

Position = tuple[int, int]  # an epoch, and the rows taken from it


@dataclass(frozen=True)
class Example:
    row: Row
    index: int
    place: str  # its file and line, for messages
    sequences: list[TrainSequence]  # as the algorithm encoded the row
    image_folder: Path | None = None  # where its images lie, if the model is shown any

    @property
    def prompt_tokens(self) -> list[int]:
        return self.sequences[0].tokens

    @property
    def length(self) -> int:
        return max(len(sequence.tokens) for sequence in self.sequences)


@dataclass(frozen=True)
class Encoder:
    """An encoder turns rows into tokens, and holds the limit on their length."""

    columns: ColumnMapper
    chat: Chat
    encode: Callable[[Row, Chat], list[TrainSequence]]
    limit: int
    limit_flag: str
    system_prompt: str | None
    notice: Callable[[str], None]

    def __call__(self, rows: Rows, index: int) -> Example:
        written, place = rows[index], rows.place(index)
        with errors_at(place):
            shown = row = self.columns(written)
            if uses_tools(row) and not self.chat.shows_tools:
                self.notice(
                    "The chat template has no markup for tools, so they are written as text."
                )
                shown = tools_as_text(row, self.system_prompt)
            image_folder = None
            if self.chat.image_reader:
                shown = with_images(shown, folder := rows.folder(index))
                if shows_images(shown):
                    image_folder = folder
                elif row.get("image") or row.get("images"):
                    self.notice(
                        "Warning: some rows' `image` is not shown to the model. It must be a file "
                        "or a data: URL, beside a `prompt` or `messages`."
                    )
            elif (row.get("image") or row.get("images")) and column_images(row, rows.folder(index)):
                self.notice("Warning: the rows have images, and this model takes none.")
            return Example(row, index, place, self.encode(shown, self.chat), image_folder)


def check_rows(rows: Rows, columns: ColumnMapper, check: Callable[[Row], None]) -> int:
    """Checks every row without a tokenizer, and returns a checksum of all the rows."""
    checksum = 0
    for index, row in enumerate(rows):
        try:
            check_size(row)
            check(columns(row))
        except (ValueError, TypeError) as error:
            raise ArenoError(f"{rows.place(index)}: {error}") from error
        text = repr(row)
        text = _ADDRESS.sub("", text) if " at 0x" in text else text
        checksum = zlib.crc32(text.encode(), checksum)
    return checksum


class Dataset:
    """A dataset selects some of `rows` and tokenises them lazily, so a big file starts at once."""

    def __init__(self, name: str, rows: Rows, indices: range, encoder: Encoder) -> None:
        self.name, self.encoder = name, encoder
        self.too_long: set[int] = set()
        self.refused: set[int] = set()
        self._rows, self._indices = rows, indices
        self._probed = indices[:: -(-len(indices) // PROBED_ROWS)]

    def __len__(self) -> int:
        """Counts the rows that are not yet known to be too long or malformed."""
        return len(self._indices) - len(self.too_long) - len(self.refused)

    def probe(self, every_row: bool = False) -> list[Example]:
        """Encodes rows from all over the dataset, even long ones. A malformed row raises here."""
        examples = [
            self.encoder(self._rows, i) for i in (self._indices if every_row else self._probed)
        ]
        if not self.fitting(examples):
            raise ArenoError(
                f"Every row {'' if len(examples) == len(self._indices) else 'tried '}of "
                f"{self.name} is longer than {self.encoder.limit} tokens. Raise "
                f"{self.encoder.limit_flag}, or shorten them."
            )
        return examples

    def fitting(self, examples: Iterable[Example]) -> list[Example]:
        # A row is never truncated, because that could remove every token there is to train.
        return [example for example in examples if self._fits(example)]

    def batches(
        self, size: int, seed: int | None, epochs: int | None, start: Position = (0, 0)
    ) -> Iterator[tuple[list[Example], Position]]:
        """Yields each batch and the position after it. An epoch's last batch may be short."""
        shuffler = random.Random(seed)
        for epoch in range(epochs) if epochs else itertools.count():
            order = list(self._indices)
            if seed is not None:
                shuffler.shuffle(order)
            if epoch < start[0]:
                continue
            batch: list[Example] = []
            for taken in range(start[1] if epoch == start[0] else 0, len(order)):
                batch += self._usable(order[taken])
                if len(batch) == size or (batch and taken + 1 == len(order)):
                    yield batch, (epoch, taken + 1)
                    batch = []

    def _fits(self, example: Example) -> bool:
        if example.length > self.encoder.limit:
            self.too_long.add(example.index)
        return example.index not in self.too_long

    def _usable(self, index: int) -> list[Example]:
        if index in self.too_long or index in self.refused:
            return []
        try:
            return self.fitting([self.encoder(self._rows, index)])
        except ArenoError as error:  # training has begun, and one bad row should not end it
            if not self.refused:
                self.encoder.notice(f"Warning: skipping {error}")
            self.refused.add(index)
            return []


class BatchQueue:
    """This queue hands out batches in order, and lets a caller peek at the batches to come."""

    def __init__(self, batches: Iterator[tuple[list[Example], Position]], start: Position) -> None:
        self.position = start  # moved by `take`, and never by `peek`
        self._batches = batches
        self._ahead: list[tuple[list[Example], Position]] = []

    def __bool__(self) -> bool:
        return bool(self.peek(1))

    def peek(self, count: int) -> list[tuple[list[Example], Position]]:
        self._ahead += itertools.islice(self._batches, max(0, count - len(self._ahead)))
        return self._ahead[:count]

    def take(self) -> list[Example]:
        """Returns the next batch, or an empty list once the data has run out."""
        if not self:
            return []
        batch, self.position = self._ahead.pop(0)
        return batch
