"""Tables, and the reader of CSV and TSV files as spreadsheets save them. Every cell is text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from areno.plugin import ArenoError, DataFile, Row, Rows
from areno_data.header import HEADER_WITHIN, find_header
from areno_data.other_formats import refuse_other_format

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;]*\n', re.IGNORECASE)

Record = tuple[int, list[str]]  # a row's number, and its cells


class Table(Rows):
    def __init__(
        self, records: Iterator[Record], place: Callable[[int], str], advice: str = ""
    ) -> None:
        """The first record is the header. `advice` is for a row with too many or too few cells."""
        self._place = place
        line, header = next(records, (1, []))
        names = [name.strip() for name in header]
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise ArenoError(f"{place(line)}: two columns are named '{twice[0]}'.")
        self.header = {name: column for column, name in enumerate(names) if name}
        width = max(self.header.values(), default=0) + 1
        self._cells: list[tuple[str, ...]] = []
        self._lines: list[int] = []
        for line, cells in records:
            if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                raise ArenoError(
                    f"{place(line)}: {len(cells)} cells, but the header has {width}. {advice}"
                )
            if cells != header:  # paginated exports repeat the header
                self._cells.append(tuple(cells))
                self._lines.append(line)

    def __len__(self) -> int:
        return len(self._cells)

    def row(self, index: int) -> Row:
        cells = self._cells[index]
        return {name: cells[column] for name, column in self.header.items()}

    def place(self, index: int) -> str:
        return self._place(self._lines[index])


def read_delimited(file: DataFile) -> Table:
    path = file.path
    refuse_other_format(path)
    text = file.text()
    # No cell is too large here, because each row's size is checked later.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiters = _DELIMITERS if path.suffix.lower() != ".tsv" else "\t,;"
    if hint := _EXCEL_HINT.match(text):
        delimiters, text = hint[1], text[hint.end() - 1 :]
    stream = io.StringIO(text)
    top = list(islice(stream, HEADER_WITHIN))
    candidates = (
        (number, each, next(csv.reader([line[:100_000]], delimiter=each, skipinitialspace=True)))
        for number, line in enumerate(top)
        for each in delimiters
    )
    number, delimiter = find_header(candidates, file.columns) or (0, delimiters[0])
    if any(line.strip(f"{delimiters} \n") for line in top[:number]):
        file.say(f"Reading {path} from its header, line {number + 1}.")
    spaced = bool(top) and f"{delimiter} " in re.sub('"[^"]*"', "x", top[number])
    dialect = {"delimiter": delimiter, "skipinitialspace": spaced, "strict": True}
    advice = (
        f"Give every row one cell a column, and quote those that hold {delimiter!r} or a line "
        "break."
    )

    def place(line: int) -> str:
        return f"{path}, line {line}"

    try:
        return Table(_records(stream, number, dialect, place), place, advice)
    except ArenoError as error:
        if delimiter != "\t":
            raise
        try:  # many programs write tabs with no quoting, so a quote is only a character
            return Table(
                _records(stream, number, dialect | {"quoting": csv.QUOTE_NONE}, place), place
            )
        except ArenoError:
            raise error from None


def _records(
    stream: io.StringIO, skipped: int, dialect: dict[str, Any], place: Callable[[int], str]
) -> Iterator[Record]:
    """Yields the starting line number and the cells of each row that is not blank."""
    stream.seek(0)
    reader, line = csv.reader(islice(stream, skipped, None), **dialect), skipped + 1
    try:
        for cells in reader:
            if dialect["delimiter"] == "\t" and _swallowed_rows(cells):
                raise ArenoError(f"{place(line)}: a quote runs on over several rows.")
            if "".join(cells).strip():
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ArenoError(
            f'{place(line)}: {error}. Close each quoted cell, and write a quote inside one as "".'
        ) from error


def _swallowed_rows(cells: list[str]) -> bool:
    """Returns whether, in some quoted cell, every line but the last looks like a row."""
    for cell in cells:
        *rows, _ = cell.split("\n")
        if rows and all(row.count("\t") == len(cells) - 1 > 0 and row[0] != "\t" for row in rows):
            return True
    return False
