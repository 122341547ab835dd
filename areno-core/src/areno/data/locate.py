"""Opens `--dataset-path` as rows: from a file, a folder, a hub id or a loader."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from areno.base.config import Hub
from areno.base.errors import ArenoError
from areno.base.secrets import without_secrets
from areno.base.text import require_file
from areno.data.readers import DataFile, Part, as_rows, data_suffixes, laid_out, read_file
from areno.data.rows import Rows, datasets_reader
from areno.plugins.usercode import given_object, load_function, user_traceback

_HUB_ID = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "eval", "evaluation"), "test"),
}
own_outputs: ContextVar[list[Path] | None] = ContextVar("outputs", default=None)


@contextmanager
def leaving_out_outputs(*own: Path) -> Iterator[None]:
    """Within the block, a folder's rows leave out the files `own`, also when a loader reads it.
    Earlier outputs of `eval` and `generate` are left out too, unless there is nothing else."""
    token = own_outputs.set([path.resolve() for path in own])
    try:
        yield
    finally:
        own_outputs.reset(token)


def open_rows(
    path: str,
    hub: Hub = "hf",
    columns: Collection[str] = (),
    loader: str | None = None,
    splits: Sequence[str] = (),
    quiet: bool = False,
) -> Rows:
    """Opens the dataset at `path`. `columns` are the values of --prompt-key and the like.

    If `path` names no split, the first of `splits` that it has is read, or else `train`.
    Rows that a program gave in place of a path do not go through `loader`.
    """
    named = {name.strip().lower() for each in columns for name in (each, *each.split(","))}
    wanted = DataFile(Path(path[:]), named, Part(splits=splits))
    wanted = replace(wanted, say=lambda _: None) if quiet else wanted
    if (given := given_object(path)) is not None:
        return laid_out(_one_split(given, path, splits), wanted)
    read = partial(_read, hub=hub, wanted=replace(wanted, for_loader=bool(loader)))
    if not loader:
        return as_rows(read(path), path)
    return _one_split(_call_loader(loader, path, read), without_secrets(path), splits)


def split_of(name: str) -> str | None:
    """Returns the split that the last split word in `name` stands for, if it has any."""
    words = re.findall(r"[a-z]+", name.lower())
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), None)


def first_split(wanted: Iterable[str], present: Iterable[Any], name: object) -> str:
    """Returns the first of the `wanted` splits that is present, by its own name there, or ""."""
    own = {split_of(str(split)): split for split in present}
    if split := next((own[each] for each in wanted if each in own), ""):
        print(f"Reading the split '{split}' of {name}.", file=sys.stderr)
    return split


def _one_split(dataset: Any, name: str, splits: Sequence[str]) -> Rows:
    if isinstance(dataset, Mapping):
        dataset = dataset.get(first_split(splits, dataset, name) or "train", dataset)
    return as_rows(dataset, name)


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


def _read(written: str | Path, hub: Hub, wanted: DataFile) -> Any:
    is_whole = Path(written).expanduser().exists()
    if "://" in str(written) and not is_whole:
        raise ArenoError("A dataset is not read from a URL. Download it, or give a loader for it.")
    # In NAME[:CONFIG[:SPLIT]], a split may hold a colon of its own, as in train[:100].
    name, config, part = [str(written), "", ""] if is_whole else _parts(str(written))
    path = Path(name).expanduser()
    file = replace(wanted, path=path, part=replace(wanted.part, name=part))
    if path.is_file():
        file.part.name = part or config
        rows = read_file(file)
    elif path.is_dir():
        rows = datasets_reader(f"Reading the folder {path}").read_folder(file, config)
    else:
        nested = "/" in name and Path(name.partition("/")[0]).is_dir()
        if nested or path.suffix.lower() in data_suffixes() or not _HUB_ID.fullmatch(name):
            require_file(path, "dataset")
        reader = datasets_reader(f"{name} is not a file or folder here, and a hub's dataset")
        rows = reader.read_repository(reader.find_on_hub(name, hub), config, file)
    if file.part.name:
        raise ArenoError(f"{path} has no part '{file.part.name}'. Drop the '::' and what follows.")
    return rows


def _parts(written: str) -> list[str]:
    return [*written.split(":", 2), "", ""][:3]
