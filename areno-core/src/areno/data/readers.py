"""Dataset readers, chosen by a file's suffix. Core reads JSON, and plugins read the rest."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from areno.base.errors import ArenoError
from areno.base.text import read_text
from areno.data.json_files import JsonRows
from areno.data.rows import Listed
from areno.plugins.registry import hints, installed
from areno.plugins.usercode import user_traceback

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class DataFile:
    """The argument of a reader, which returns the file's rows as a list or an iterator of dicts."""

    path: Path
    columns: Collection[str]  # column names to expect, in lower case: they identify a header line

    def text(self) -> str:
        """Decodes the file as UTF-8, UTF-16 or UTF-32, with line feeds as line endings."""
        return read_text(self.path, "dataset")


def data_suffixes() -> list[str]:
    """Lists the suffixes of data files. Those of our own readers count even if the reader is not
    installed, so that a folder's CSV files give an error instead of being left out."""
    ours = (name for names in hints()["readers"].values() for name in names)
    names = dict.fromkeys((*_JSON_SUFFIXES, *ours, *installed().names("readers")))
    return [name for name in names if name.startswith(".")]


def read_file(path: Path, columns: Collection[str]) -> Any:
    """Returns a file's rows, in any form that `as_rows` takes. An unknown suffix means JSON."""
    suffix = path.suffix.lower()
    if suffix in data_suffixes() and suffix not in _JSON_SUFFIXES:
        return _call_reader(installed().load("readers", suffix), DataFile(path, columns))
    if suffix in (".xlsx", ".xls", ".ods", ".gz", ".zip", ".zst"):
        raise ArenoError(f"{path}: {suffix} files are not read. Save it as CSV, or unpack it.")
    return JsonRows(path)


def _call_reader(reader: Callable[[DataFile], Any], file: DataFile) -> Any:
    try:
        rows = reader(file)
        return Listed(str(file.path), list(rows)) if isinstance(rows, list | Iterator) else rows
    except (ArenoError, OSError):
        raise
    except Exception as error:
        raise ArenoError(f"The reader of {file.path} failed:\n{user_traceback(error)}") from None
