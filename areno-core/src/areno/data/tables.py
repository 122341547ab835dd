"""This module reads CSV and TSV files as spreadsheets save them. Every cell stays text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from areno.base.errors import ArenoError
from areno.base.text import read_text
from areno.data.rows import MAX_ROW_CHARACTERS, Row, Rows

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;]*\n', re.IGNORECASE)
_HEADER_WITHIN = 30  # lines


class TableRows(Rows):
    """This class reads a table. The lower-case column names `known` identify the header line."""

    def __init__(self, path: Path, known: Collection[str]) -> None:
        self._path = path
        text = read_text(path, "dataset")
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        delimiters = _DELIMITERS if path.suffix.lower() != ".tsv" else "\t,;"
        if hint := _EXCEL_HINT.match(text):
            delimiters, text = hint[1], text[hint.end() - 1 :]
        stream = io.StringIO(text)
        top = list(islice(stream, _HEADER_WITHIN))
        number, delimiter = _find_header(top, delimiters, known)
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


def _find_header(lines: list[str], delimiters: str, known: Collection[str]) -> tuple[int, str]:
    """Returns the index of the header's line, and its delimiter."""
    candidates = []
    for number, line in enumerate(lines):
        for delimiter in delimiters:
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            names = [name for cell in cells if (name := cell.strip().lower())]
            candidates.append((number, delimiter, len(names), sum(n in known for n in names)))
    widths = Counter((each[1], each[2]) for each in candidates if each[2] > 1)
    usual = max(widths, key=widths.__getitem__, default=None)
    full = [each for each in candidates if each[1:3] == usual]
    # A known name below three full rows is a cell. Above, the most known names make the header.
    lowest = full[2][0] if len(full) > 3 else len(lines)
    if named := [each for each in candidates if each[3] and each[0] <= lowest]:
        best = max(named, key=lambda each: (each[2] > 1, each[3], -each[0], each[2]))
    else:
        best = next(iter(full), (0, delimiters[0], 0, 0))
    return best[0], best[1]
