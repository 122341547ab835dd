"""Finds a table's header, which may lie below a title or notes."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

HEADER_WITHIN = 30  # lines
_NAME = re.compile(r"[^\W\d][\w .-]*\w|\w")  # unlike a sentence or a number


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


def find_header(
    candidates: Iterable[tuple[int, str, list[str]]], known: Collection[str]
) -> tuple[int, str] | None:
    """Each candidate is a line's index, a delimiter, and the cells that it gives. Returns the index
    and the delimiter of the line with the most `known` names, or else of the first full one."""
    lines = []
    for number, delimiter, cells in candidates:
        names = [name for cell in cells if (name := cell.strip().lower())]
        lines.append(_Line(number, delimiter, names, sum(name in known for name in names)))
    widths = Counter((line.delimiter, len(line.cells)) for line in lines if len(line.cells) > 1)
    usual = max(widths, key=widths.__getitem__, default=None)
    full = [line for line in lines if (line.delimiter, len(line.cells)) == usual]
    # A known name below three full rows is a cell. Above, the most known names make the header.
    lowest = full[2].number if len(full) > 3 else HEADER_WITHIN
    named = [line for line in lines if line.known and line.number <= lowest]
    if named := [line for line in named if not _is_row(line, full, known)]:
        best = max(named, key=lambda n: (len(n.cells) > 1, n.known, -n.number, len(n.cells)))
        return best.number, best.delimiter
    return (full[0].number, full[0].delimiter) if full else None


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
