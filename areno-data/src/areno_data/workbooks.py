"""The reader of Excel and OpenDocument workbooks. Every cell is text, as in a CSV file."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from areno.internal import Joined, first_split, split_of
from areno.plugin import ArenoError, DataFile, Rows
from areno_data.arrow import read_errors
from areno_data.header import HEADER_WITHIN, find_header
from areno_data.tables import Record, Table

_UNCALCULATED = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f>[^<]*</f>(<v ?/>|<v></v>)?</c>')


class Sheet:
    def __init__(self, book: CalamineWorkbook, name: str, file: DataFile) -> None:
        self.name, self._file = name, file
        self._records = [*_records(book, name, file.path.suffix.lower() != ".ods")]
        top = enumerate(self._records[:HEADER_WITHIN])
        candidates = ((index, "", cells) for index, (_, cells) in top)
        self._start, _ = find_header(candidates, file.columns) or (0, "")
        header = self._records[self._start][1] if self._records else []
        self.names = {cell.strip().lower() for cell in header} - {""}
        self.size = len(self._records) - self._start - 1

    def table(self) -> Table:
        where, records = f"{self._file.path}, sheet {self.name!r}", self._records[self._start :]
        if self._start:
            self._file.say(f"Reading {where} from its header, row {records[0][0]}.")
        number, header = records[0]
        # A sheet may have notes beside its table. Such a column is named by its position.
        used = {column for _, cells in records for column, cell in enumerate(cells) if cell.strip()}
        names = [
            name if name.strip() or column not in used else f"column {column + 1}"
            for column, name in enumerate(header)
        ]
        rows = (record for record in records if record[1] != header)
        return Table(iter([(number, names), *rows]), lambda row: f"{where} row {row}")


def read_workbook(file: DataFile) -> Rows:
    with read_errors(file.path), CalamineWorkbook.from_path(file.path) as book:
        about = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        visible = [each.name for each in about if each.visible == SheetVisibleEnum.Visible]
        named = file.part.take(each.name for each in about)
        sheets = [Sheet(book, name, file) for name in ([named] if named else visible)]
        _refuse_uncalculated(file.path)
    if file.part.name and len(about) > 1:
        raise ArenoError(f"{file.path} has no sheet {file.part.name!r}, only {_listed(sheets)}.")
    if not (sheets := [sheet for sheet in sheets if sheet.size > 0]):
        raise ArenoError(f"{file.path} has no sheet with rows below a header.")
    chosen = _chosen(sheets, file)
    if left := [sheet for sheet in sheets if sheet not in chosen]:
        file.say(
            f"Reading {_listed(chosen)} of {file.path}, and not {_listed(left)}. To choose a "
            "sheet, add ::SHEET to the path."
        )
    return Joined([sheet.table() for sheet in chosen])


def _chosen(sheets: list[Sheet], file: DataFile) -> list[Sheet]:
    """Returns the wanted split's sheet with the most known columns, and those with its header."""
    known = {sheet: len(sheet.names & {*file.columns}) for sheet in sheets}
    splits = {sheet: split_of(sheet.name) for sheet in [s for s in sheets if known[s]] or sheets}
    wanted = first_split(file.part.splits, splits.values(), file.path) if len(splits) > 1 else ""
    pools = (
        [s for s, own in splits.items() if own == split] for split in (wanted or "train", None)
    )
    pool = next(filter(None, pools), [*splits])
    best = max(pool, key=lambda sheet: (known[sheet], sheet.size))
    return [sheet for sheet in pool if sheet.names == best.names]


def _refuse_uncalculated(path: Path) -> None:
    """A program that writes a formula, such as openpyxl, saves no value. It would read as blank."""
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        with zipfile.ZipFile(path) as book:
            for name in (name for name in book.namelist() if name.startswith("xl/worksheets/")):
                if cell := _UNCALCULATED.search(book.read(name)):
                    raise ArenoError(
                        f"the formula in cell {cell[1].decode()} was never calculated. Open the "
                        "workbook in a spreadsheet program, and save it."
                    )


def _records(book: CalamineWorkbook, name: str, knows_merges: bool) -> Iterator[Record]:
    sheet = book.get_sheet_by_name(name, load_merged_cells=knows_merges)
    rows = sheet.to_python(skip_empty_area=False)
    # A cell that is merged downwards holds for each of its rows.
    for (top, column), (bottom, _) in (knows_merges and sheet.merged_cell_ranges) or ():
        for row in rows[top + 1 : bottom + 1]:
            if column < len(row) and any(cell != "" for cell in row):
                row[column] = rows[top][column]
    for number, row in enumerate(rows, 1):
        if "".join(cells := [*map(_as_text, row)]).strip():
            yield number, cells


def _as_text(value: Any) -> str:
    match value:
        case bool():
            return "TRUE" if value else "FALSE"
        case float():  # a workbook keeps 15 digits
            return f"{value:.15g}" if abs(value) < 1e15 else f"{value:.0f}"
        case datetime.datetime() if value.time() == datetime.time():
            return str(value.date())
    return str(value).replace("\r\n", "\n")


def _listed(sheets: list[Sheet]) -> str:
    return ", ".join(repr(sheet.name) for sheet in sheets[:12])
