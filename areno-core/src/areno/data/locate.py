"""Opens `--dataset-path` as rows: from a file, a folder, a hub id or a loader."""

import json
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from areno.base.config import Hub
from areno.base.errors import ArenoError
from areno.base.secrets import without_secrets
from areno.base.text import require_file
from areno.data.layouts import KNOWN_COLUMNS
from areno.data.readers import data_suffixes, read_file
from areno.data.rows import MAX_ROW_CHARACTERS, Joined, Listed, Rows, datasets_reader
from areno.plugins.usercode import given_object, load_function, user_traceback

_HUB_ID = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")
_CARD = "dataset_info.json"  # it describes a folder, and holds no rows
_TABLE_MARKS = ("iloc", "with_format")  # attributes of a pandas table, and of a `datasets` one
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "eval", "evaluation"), "test"),
}
# Columns that identify the output of `areno generate`, and of `areno eval --output`.
_OUTPUT_COLUMNS = ({"row_index", "generated_with"}, {"group", "row", "completion", "rewards"})
_outputs: ContextVar[list[Path] | None] = ContextVar("outputs", default=None)


@contextmanager
def leaving_out_outputs(*own: Path) -> Iterator[None]:
    """Within the block, a folder's rows leave out the files `own`, also when a loader reads it.
    Earlier outputs of `eval` and `generate` are left out too, unless there is nothing else."""
    token = _outputs.set([path.resolve() for path in own])
    try:
        yield
    finally:
        _outputs.reset(token)


def open_rows(
    path: str,
    hub: Hub = "hf",
    columns: Collection[str] = (),
    loader: str | None = None,
    splits: Sequence[str] = (),
) -> Rows:
    """Opens the dataset at `path`. A table's header may have `columns` besides the usual names.

    If `path` names no split, the first of `splits` that it has is read, or else `train`.
    Rows that a program gave in place of a path do not go through `loader`.
    """
    if (given := given_object(path)) is not None:
        return as_rows(given, path, splits)
    known = {*KNOWN_COLUMNS, *(name.lower() for name in columns)}
    read = partial(_read, hub=hub, known=known, splits=splits)
    if not loader:
        return as_rows(read(path), path, splits)
    return as_rows(_call_loader(loader, path, read), without_secrets(path), splits)


def as_rows(dataset: Any, name: str, splits: Sequence[str] = ()) -> Rows:
    if isinstance(dataset, Mapping):
        dataset = dataset.get(_first_split(splits, dataset, name) or "train", dataset)
    if not isinstance(dataset, Rows) and any(hasattr(dataset, each) for each in _TABLE_MARKS):
        dataset = datasets_reader(f"Reading a {type(dataset).__name__}").read_object(dataset, name)
    if isinstance(dataset, Iterator):
        dataset = list(dataset)
    if isinstance(dataset, str | Mapping) or not hasattr(dataset, "__len__"):
        raise ArenoError(f"The dataset {name} is a {type(dataset).__name__}. Give a list of dicts.")
    if not len(dataset):
        raise ArenoError(f"The dataset {name} has no rows.")
    return dataset if isinstance(dataset, Rows) else Listed(name, dataset)


def _first_split(wanted: Sequence[str], present: Iterable[Any], name: object) -> str:
    """Returns the first of the `wanted` splits that is present, by its own name there, or ""."""
    own = {_split_of(Path(str(split))): split for split in present}
    if split := next((own[each] for each in wanted if each in own), ""):
        print(f"Reading the split '{split}' of {name}.", file=sys.stderr)
    return split


def _lent_function(name: str, /, *arguments: Any, **options: Any) -> Any:
    """Calls a function of `datasets` for a loader. A loader that calls none needs no plugin."""
    return datasets_reader(f"Reading with {name}").call(name, *arguments, **options)


def _call_loader(target: str, path: str, read: Any) -> Any:
    loader = load_function(target, "load_training_dataset", "dataset loader")
    lent = {name: partial(_lent_function, name) for name in ("load_dataset", "load_from_disk")}
    try:
        return loader(path, default_loader=read, **lent)
    except ArenoError:
        raise
    except (Exception, SystemExit) as error:
        raise ArenoError(
            f"The dataset loader {target} failed:\n{user_traceback(error)}\nIt is called with the "
            "path, and the keywords default_loader, load_dataset and load_from_disk."
        ) from None  # Python would print the cause, with any key that it quotes


def _read(written: str | Path, hub: Hub, known: Collection[str], splits: Sequence[str]) -> Any:
    path = Path(written).expanduser()
    if path.is_file():
        return read_file(path, known)
    if "://" in str(written):
        raise ArenoError("A dataset is not read from a URL. Download it, or give a loader for it.")
    name, config, split = [str(path), "", ""] if path.exists() else _parts(str(written))
    folder = Path(name).expanduser()
    choose = partial(_first_split, splits) if splits and not split else None
    if not folder.is_dir():
        parent = name.partition("/")[0]
        nested = "/" in name and Path(parent).is_dir()
        if nested or path.suffix.lower() in data_suffixes() or not _HUB_ID.fullmatch(name):
            require_file(folder, "dataset")
        reader = datasets_reader(f"{name} is not a file or folder here, and a hub's dataset")
        return reader.read_repository(reader.find_on_hub(name, hub), config, split, choose)
    if (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file():
        return datasets_reader(f"Reading {folder}").read_saved(folder, split, choose)
    if config:
        reader = datasets_reader(f"Reading a config of {folder}")
        return reader.read_repository(str(folder), config, split, choose)
    files = _split_files(folder, split, splits)
    return Joined([as_rows(read_file(file, known), str(file)) for file in files])


def _parts(written: str) -> list[str]:
    """Splits NAME[:CONFIG[:SPLIT]]. A split may hold a colon of its own, as in train[:100]."""
    return [*written.split(":", 2), "", ""][:3]


def _split_files(folder: Path, split: str, splits: Sequence[str]) -> list[Path]:
    """Returns the data files of one split, so that a test set is never trained on by mistake."""
    words = {file: _split_of(file.relative_to(folder)) for file in _data_files(folder)}
    if not words:
        raise ArenoError(f"The folder {folder} has no {', '.join(data_suffixes())} file.")
    split = split or _first_split(splits, words.values(), folder)
    wanted = _SPLIT_WORDS.get(split or "train", split)
    files = [file for file, own in words.items() if own == wanted or file.stem == split]
    if not split:
        files = files or [file for file, own in words.items() if not own]
        if files and len(files) < len(words):
            left = _listed(file.name for file in words if file not in files)
            print(
                f"Reading {_listed(f.name for f in files)} of {folder}, and not {left}.",
                file=sys.stderr,
            )
    if twice := [f for f, after in pairwise(files) if f.with_suffix("") == after.with_suffix("")]:
        raise ArenoError(f"{folder} has {twice[0].stem} in two formats. Give one file.")
    if not files:
        raise ArenoError(
            f"No file in {folder} is named for the split '{split or 'train'}'. It has "
            f"{_listed(file.name for file in words)}. Give a file, or FOLDER::SPLIT."
        )
    return files


def _data_files(folder: Path) -> list[Path]:
    suffixes = data_suffixes()
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in suffixes and file.is_file() and file.name != _CARD
        if "/." not in f"/{file.relative_to(folder)}"
    ]
    if (own := _outputs.get()) is None:
        return files
    files = [file for file in files if file.resolve() not in own]
    inputs = [file for file in files if not _is_output(file)] or files
    if left := _listed(file.name for file in files if file not in inputs):
        print(f"Not reading {left} of {folder}, which AReno wrote.", file=sys.stderr)
    return inputs


def _is_output(file: Path) -> bool:
    with suppress(ValueError, TypeError, RecursionError), file.open("rb") as lines:
        first = {*json.loads(lines.readline(MAX_ROW_CHARACTERS))}
        return any(columns <= first for columns in _OUTPUT_COLUMNS)
    return False


def _split_of(file: Path) -> str | None:
    """Returns the split that the innermost split word in the path `file` names, if any."""
    words = re.findall(r"[a-z]+", str(file.with_suffix("")).lower())
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), None)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(list(names)[:8])
