"""Chooses the files of a folder that hold its rows, and names those that it leaves out."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from areno.internal import (
    Joined,
    as_rows,
    data_suffixes,
    first_split,
    own_outputs,
    read_file,
    split_of,
)
from areno.plugin import ArenoError, DataFile, Rows
from areno_data import ARCHIVES, COMPRESSED, DOCUMENTS, WORKBOOKS
from areno_data.other_formats import refuse_other_format

# Hidden files, what macOS adds to an archive, Excel's lock files, and the card of `datasets`.
_NOT_DATA = re.compile(r"(^|/)(\.|__MACOSX/|~\$|dataset_info\.json$)")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|notice|citation)", re.IGNORECASE)
_CONVERSATIONS = re.compile(r"conversations(-\d+)?\.json")
_ACCOUNT_FILES = {"user.json", "users.json"}  # in the exports of ChatGPT and Claude
# Columns that identify the output of `areno generate`, and of `areno eval --output`.
_OUTPUT_COLUMNS = ({"row_index", "generated_with"}, {"group", "row", "completion", "rewards"})
_LONGEST_LINE = 16_000_000


def read_files(folder: DataFile) -> Rows:
    files = _of_one_split(folder, _of_one_kind(folder, _data_files(folder)))
    if not _are_documents(files):
        _refuse_copies(folder.path, files)
    elif not (files := [file for file in files if file.stat().st_size]):
        raise ArenoError(f"Every document in {folder.path} is empty.")
    part = folder.part  # each file may need it, as each day of a messenger's export does
    each = [replace(folder, path=file, part=replace(part)) for file in files]
    rows = Joined([as_rows(read_file(file), str(file.path)) for file in each])
    part.name = min(file.part.name for file in each)
    return rows


def _data_files(folder: DataFile) -> list[Path]:
    path, suffixes = folder.path, data_suffixes()
    present = [
        file
        for file in sorted(path.rglob("*"))
        if not _NOT_DATA.search(file.relative_to(path).as_posix()) and file.is_file()
    ]
    files = [file for file in present if _inner(file).suffix.lower() in suffixes]
    if (own := own_outputs.get()) is not None:
        files = [file for file in files if file.resolve() not in own]
        inputs = [file for file in files if not _is_output(file)] or files
        if left := _listed({*files} - {*inputs}):
            folder.say(f"Not reading {left} of {path}, which AReno wrote.")
        files = inputs
    if not files:
        for file in present[:1]:
            refuse_other_format(file)
        raise ArenoError(f"The folder {path} has no {', '.join(suffixes)} file.")
    if _are_documents(files) and (left := _listed({*present} - {*files})):
        folder.say(f"Not reading {left} of {path}, as only {', '.join(DOCUMENTS)} files are text.")
    return files


def _of_one_kind(folder: DataFile, files: list[Path]) -> list[Path]:
    """Prefers files of rows to workbooks, those to documents, and those to archives. The others are
    mostly what the rows were made from, or notes on them."""
    path = folder.path
    if suffix := folder.part.take({_inner(file).suffix for file in files}):
        return [file for file in files if _inner(file).suffix.lower() == suffix.lower()]
    chats = [file for file in files if _CONVERSATIONS.fullmatch(file.name)]
    if chats and _ACCOUNT_FILES & {file.name for file in files}:
        folder.say(f"Reading only {_listed(chats)} of {path}, which is an app's export.")
        return chats
    data = [file for file in files if not _is_about_the_data(file)]
    best = min(map(_rank, data or files))
    if left := [file for file in data if _rank(file) != best]:
        instead = f"{path}::{_inner(left[0]).suffix}"
        folder.say(f"Not reading {_listed(left)} of {path}. To read those, give {instead}.")
    return [file for file in files if _rank(file) == best]


def _of_one_split(folder: DataFile, files: list[Path]) -> list[Path]:
    """Returns the files of one split, so that a test set is never trained on by mistake."""
    path, part = folder.path, folder.part
    split_in: Callable[[str], str | None] = _exact_split if _are_documents(files) else split_of
    splits = {file: split_in(str(_inner(file.relative_to(path)).with_suffix(""))) for file in files}
    pages = [own for file, own in splits.items() if not _is_about_the_data(file)]
    if _are_documents(files) and not all(pages):
        splits = dict.fromkeys(files)  # a manual may well have a page called "train"
    if name := part.name:
        wanted = _exact_split(name) or name
        chosen = [file for file, own in splits.items() if wanted == own or name == _stem(file)]
        if chosen:
            part.take([name])
            return chosen
        if not (_exact_split(name) or any(splits.values())):
            return files  # it may name a sheet or a speaker
    elif wanted := first_split(part.splits, splits.values(), path):
        return [file for file, own in splits.items() if own == wanted]
    else:
        chosen = [file for file, own in splits.items() if own == "train"]
        if chosen := chosen or [file for file, own in splits.items() if not own]:
            if left := _listed({*files} - {*chosen}):
                folder.say(f"Reading {_listed(chosen)} of {path}, and not {left}.")
            return chosen
    raise ArenoError(
        f"No file in {path} is named for the split '{name or 'train'}'. It has {_listed(files)}. "
        "Give a file, or FOLDER::SPLIT."
    )


def _exact_split(name: str) -> str | None:
    """Reads `train`, `train/chapter` and `wiki.train` as a split, but not `how-to-train`."""
    word = name.partition("/")[0].rpartition(".")[2]
    return split_of(word) if word.isalpha() else None


def _refuse_copies(folder: Path, files: list[Path]) -> None:
    seen = set()
    for file in files:
        if (key := (file.parent, _stem(file))) in seen:
            raise ArenoError(f"{folder} has {_stem(file)} in two formats. Give one file.")
        seen.add(key)


def _inner(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in COMPRESSED else file


def _stem(file: Path) -> str:
    return _inner(file).stem


def _rank(file: Path) -> int:
    kinds = enumerate((WORKBOOKS, DOCUMENTS, ARCHIVES), 1)
    return next((rank for rank, kind in kinds if _inner(file).suffix.lower() in kind), 0)


def _are_documents(files: list[Path]) -> bool:
    return all(_inner(file).suffix.lower() in DOCUMENTS for file in files)


def _is_about_the_data(file: Path) -> bool:
    return _are_documents([file]) and bool(_ABOUT_THE_DATA.fullmatch(file.stem))


def _is_output(file: Path) -> bool:
    with suppress(ValueError, TypeError, RecursionError), file.open("rb") as lines:
        first = {*json.loads(lines.readline(_LONGEST_LINE))}
        return any(columns <= first for columns in _OUTPUT_COLUMNS)
    return False


def _listed(files: Iterable[Path]) -> str:
    names = [file.name for file in sorted(files)]
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
