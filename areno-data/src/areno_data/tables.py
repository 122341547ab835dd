"""The reader of CSV and TSV files, as spreadsheets save them. Every cell stays text."""

import csv
import io
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from areno.internal import Rows
from areno.plugin import ArenoError, DataFile, Row

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;]*\n', re.IGNORECASE)
_NAME = re.compile(r"[^\W\d][\w .-]*\w|\w")  # unlike a sentence or a number
_HEADER_WITHIN = 30  # lines


class TableRows(Rows):
    """A table's rows. Its header is the line near the top with the most known column names."""

    def __init__(self, file: DataFile) -> None:
        self._path = path = file.path
        text = file.text()
        # No cell is too large here, because each row's size is checked later.
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        delimiters = _DELIMITERS if path.suffix.lower() != ".tsv" else "\t,;"
        if hint := _EXCEL_HINT.match(text):
            delimiters, text = hint[1], text[hint.end() - 1 :]
        stream = io.StringIO(text)
        top = list(islice(stream, _HEADER_WITHIN))
        number, delimiter = _find_header(top, delimiters, file.columns)
        if any(line.strip(f"{delimiters} \n") for line in top[:number]):
            print(f"Reading {path} from its header, line {number + 1}.", file=sys.stderr)
        spaced = bool(top) and f"{delimiter} " in re.sub('"[^"]*"', "x", top[number])
        dialect = {"delimiter": delimiter, "skipinitialspace": spaced, "strict": True}
        try:
            self._read(stream, number, dialect)
        except ArenoError as error:
            if delimiter != "\t":
                raise
            try:  # many programs write tabs with no quoting, so a quote is only a character
                self._read(stream, number, dialect | {"quoting": csv.QUOTE_NONE})
            except ArenoError:
                raise error from None

    def __len__(self) -> int:
        return len(self._cells)

    def row(self, index: int) -> Row:
        cells = self._cells[index]
        return {name: cells[column] for name, column in self._columns.items()}

    def place(self, index: int) -> str:
        return f"{self._path}, line {self._lines[index]}"

    def _read(self, stream: io.StringIO, header_line: int, dialect: dict[str, Any]) -> None:
        records = self._records(stream, header_line, dialect)
        line, header = next(records, (1, []))
        names = [name.strip() for name in header]
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise ArenoError(f"{self._path}, line {line}: two columns are named '{twice[0]}'.")
        self._columns = {name: column for column, name in enumerate(names) if name}
        width = max(self._columns.values(), default=0) + 1
        self._cells: list[tuple[str, ...]] = []
        self._lines: list[int] = []
        for line, cells in records:
            if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                raise ArenoError(
                    f"{self._path}, line {line}: {len(cells)} cells, but the header has {width}. "
                    f"Give every row one cell a column, and quote those that hold "
                    f"{dialect['delimiter']!r} or a line break."
                )
            if dialect["delimiter"] == "\t" and _swallowed_rows(cells):
                raise ArenoError(f"{self._path}, line {line}: a quote runs on over several rows.")
            if cells != header:  # paginated exports repeat the header
                self._cells.append(tuple(cells))
                self._lines.append(line)

    def _records(
        self, stream: io.StringIO, skipped: int, dialect: dict[str, Any]
    ) -> Iterator[tuple[int, list[str]]]:
        """Yields the starting line number and the cells of each row that is not blank."""
        stream.seek(0)
        reader, line = csv.reader(islice(stream, skipped, None), **dialect), skipped + 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield line, cells
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise ArenoError(
                f"{self._path}, line {line}: {error}. Close each quoted cell, and write a quote "
                'inside one as "".'
            ) from error


def _swallowed_rows(cells: list[str]) -> bool:
    """Returns whether, in some quoted cell, every line but the last looks like a row."""
    for cell in cells:
        *rows, _ = cell.split("\n")
        if rows and all(row.count("\t") == len(cells) - 1 > 0 and row[0] != "\t" for row in rows):
            return True
    return False


@dataclass(frozen=True)
class _Line:
    """A candidate for the header: one of the file's first lines, split at one delimiter."""

    number: int
    delimiter: str
    cells: list[str]  # those that are not blank, in lower case
    known: int  # how many of them are usual names of columns

    @property
    def has_only_names(self) -> bool:
        return all(map(_NAME.fullmatch, self.cells))


def _find_header(texts: list[str], delimiters: str, known: Collection[str]) -> tuple[int, str]:
    """Returns the index of the header's line, and its delimiter."""
    lines = []
    for number, text in enumerate(texts):
        for delimiter in delimiters:
            cells = next(csv.reader([text[:100_000]], delimiter=delimiter, skipinitialspace=True))
            names = [name for cell in cells if (name := cell.strip().lower())]
            lines.append(_Line(number, delimiter, names, sum(name in known for name in names)))
    widths = Counter((line.delimiter, len(line.cells)) for line in lines if len(line.cells) > 1)
    usual = max(widths, key=widths.__getitem__, default=None)
    full = [line for line in lines if (line.delimiter, len(line.cells)) == usual]
    # A known name below three full rows is a cell. Above, the most known names make the header.
    lowest = full[2].number if len(full) > 3 else len(texts)
    named = [line for line in lines if line.known and line.number <= lowest]
    if named := [line for line in named if not _is_row(line, full, known)]:
        best = max(named, key=lambda n: (len(n.cells) > 1, n.known, -n.number, len(n.cells)))
    else:
        best = next(iter(full), _Line(0, delimiters[0], [], 0))
    return best.number, best.delimiter


def _is_row(line: _Line, full: list[_Line], known: Collection[str]) -> bool:
    """Returns whether a line with known names is only a row, under a better header."""
    recurs = any(
        cell == own and own in known
        for other in full
        if other.number > line.number and other.cells != line.cells
        for cell, own in zip(other.cells, line.cells, strict=False)
    )
    above = [other for other in full if other.number < line.number]
    if recurs or not line.has_only_names:
        return any(other.known or other.has_only_names for other in above)
    is_all_known = line.known == len(line.cells)
    return not is_all_known and any(other.known and other.has_only_names for other in above)
