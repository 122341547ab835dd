"""Dataset readers, chosen by a file's suffix, and layouts, chosen by its first row.
Core reads JSON, and plugins read the rest."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from areno.base.errors import ArenoError
from areno.base.text import read_text
from areno.data.json_files import JsonRows
from areno.data.layouts import KNOWN_COLUMNS
from areno.data.rows import Listed, Row, Rows, datasets_reader
from areno.plugins.registry import hints, installed
from areno.plugins.usercode import user_traceback

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_MARKS = ("iloc", "with_format")  # attributes of a pandas table, and of a `datasets` one


@dataclass
class Part:
    """The part of a dataset that is wanted: a split, a sheet or a speaker."""

    name: str = ""  # what follows `::` in the path, until a reader or a layout takes it
    splits: Collection[str] = ()  # if the user named no part, these are preferred to `train`

    def take(self, among: Iterable[str]) -> str:
        """Returns the one of `among` that the user named, or ""."""
        found = [each for each in among if self.name and each.lower() == self.name.lower()]
        self.name = "" if found else self.name
        return found[0] if found else ""


@dataclass(frozen=True)
class DataFile:
    """The argument of a reader, which returns the file's rows as a list or an iterator of dicts."""

    path: Path
    named_columns: Collection[str] = ()  # those of --prompt-key and the like, in lower case
    part: Part = field(default_factory=Part)
    for_loader: bool = False  # a loader gets the rows as they are written, with no layout applied
    say: Callable[[str], None] = field(default=lambda text: print(text, file=sys.stderr))

    @property
    def columns(self) -> Collection[str]:
        """Returns the column names to expect, in lower case. They identify a header line."""
        return KNOWN_COLUMNS.union(self.named_columns)

    def text(self) -> str:
        """Decodes the file as UTF-8, UTF-16 or UTF-32, with line feeds as line endings."""
        return read_text(self.path, "dataset")


class Layout(ABC):
    """Turns rows that are not one example each, such as a tree of messages, into rows that are."""

    @abstractmethod
    def matches(self, first: Row, rows: Rows, file: DataFile) -> bool: ...

    @abstractmethod
    def read(self, rows: Rows, file: DataFile) -> Iterable[Row]: ...


def data_suffixes() -> list[str]:
    """Lists the suffixes of data files. Those of our own readers count even if the reader is not
    installed, so that such a file gives an error instead of being read as JSON."""
    ours = (name for names in hints()["readers"].values() for name in names)
    names = dict.fromkeys((*_JSON_SUFFIXES, *ours, *installed().names("readers")))
    return [name for name in names if name.startswith(".")]


def read_file(file: DataFile) -> Any:
    """Returns a file's rows, in any form that `as_rows` takes. An unknown suffix means JSON."""
    suffix = file.path.suffix.lower()
    is_json = suffix in _JSON_SUFFIXES or suffix not in data_suffixes()
    reader = _read_json if is_json else installed().load("readers", suffix)
    try:
        with _errors_of(f"The reader of {file.path}"):
            rows = reader(file)
            if isinstance(rows, list | Iterator):
                rows = Listed(str(file.path), list(rows))
    except ArenoError:
        is_ours = is_json or any(suffix in each for each in hints()["readers"].values())
        if is_ours and "datasets" in installed().names("readers"):
            datasets_reader("A file").refuse_other_format(file.path)
        raise
    return laid_out(rows, file)


def laid_out(dataset: Any, file: DataFile) -> Any:
    """Applies each layout that matches. Columns that the user has named are read as they are."""
    if file.for_loader:
        return dataset
    rows = as_rows(dataset, str(file.path))
    layouts = {name: installed().load("layouts", name)() for name in installed().names("layouts")}
    while first := _first_row(rows):
        # A lone row's lists and dicts may be whole columns.
        cells = (k for k, v in first.items() if len(rows) > 1 or not isinstance(v, dict | list))
        if {name.partition(".")[0] for name in file.named_columns} & {*map(_plain, cells)}:
            break
        with _errors_of(f"A layout of {file.path}"):
            name = next((n for n, each in layouts.items() if each.matches(first, rows, file)), None)
        if not name:
            break
        with _errors_of(f"{file.path} may need --dataset-loader-fn. The layout '{name}'"):
            rows = as_rows(list(layouts.pop(name).read(rows, file)), str(file.path))
    return rows


def as_rows(dataset: Any, name: str) -> Rows:
    if not isinstance(dataset, Rows) and any(hasattr(dataset, each) for each in _TABLE_MARKS):
        dataset = datasets_reader(f"Reading a {type(dataset).__name__}").read_object(dataset, name)
    if isinstance(dataset, Iterator):
        dataset = list(dataset)
    if isinstance(dataset, str | Mapping) or not hasattr(dataset, "__len__"):
        raise ArenoError(f"The dataset {name} is a {type(dataset).__name__}. Give a list of dicts.")
    if not len(dataset):
        raise ArenoError(f"The dataset {name} has no rows.")
    return dataset if isinstance(dataset, Rows) else Listed(name, dataset)


def _read_json(file: DataFile) -> Rows:
    return JsonRows(file.path)


def _first_row(rows: Rows) -> Row | None:
    for index in range(min(len(rows), 8)):
        with suppress(ArenoError):  # the scan will name it
            return rows[index]
    return None


def _plain(column: object) -> str:
    return str(column).strip().lower()


@contextmanager
def _errors_of(plugin: str) -> Iterator[None]:
    try:
        yield
    except (ArenoError, OSError):
        raise
    except Exception as error:
        raise ArenoError(f"{plugin} failed:\n{user_traceback(error)}") from None
