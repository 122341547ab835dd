"""Datasets that are not one file: folders, hub repositories, and the objects of `datasets` and
pandas. Core calls these functions through the reader named "datasets"."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from areno.internal import first_split, hub_errors, laid_out
from areno.plugin import ArenoError, DataFile, Row, import_extra
from areno_data.arrow import ArrowRows, import_datasets, read_errors
from areno_data.folders import read_files
from areno_data.other_formats import refuse_other_format as refuse_other_format


def read_folder(folder: DataFile, config: str = "") -> Any:
    if any((folder.path / name).is_file() for name in ("dataset_dict.json", "state.json")):
        return _read_saved(folder)
    return read_repository(str(folder.path), config, folder) if config else read_files(folder)


def find_on_hub(name: str, hub: str) -> str:
    """Returns the id or folder that `datasets.load_dataset` takes for the dataset `name`."""
    if hub == "modelscope":
        modelscope = import_extra("modelscope", "--model-hub modelscope")
        with hub_errors(name, hub):
            return str(Path(modelscope.snapshot_download(repo_id=name, repo_type="dataset")))
    if "/" in name:
        return name
    from huggingface_hub import dataset_info

    # The hub redirects an old name with no owner, but `datasets` refuses one.
    with hub_errors(name, hub):
        return dataset_info(name).id


def read_repository(name: str, config: str, file: DataFile) -> Any:
    """Loads a split of a hub's dataset, or of a folder that is laid out as one."""
    datasets, named = import_datasets(name), file.part.take([file.part.name])

    def load(config: str | None) -> Any:
        split = named or _preferred(file, lambda: datasets.get_dataset_split_names(name, config))
        return datasets.load_dataset(name, config, split=split)

    with read_errors(name):
        try:
            table = load(config or None)
        except ValueError:  # a dataset with several configs and no default, such as GSM8K
            if config or "main" not in datasets.get_dataset_config_names(name):
                raise
            table = load("main")
    return laid_out(table, file)


def _read_saved(folder: DataFile) -> Any:
    """Loads a split of a folder that `save_to_disk` wrote."""
    path, datasets = folder.path, import_datasets(folder.path)
    with read_errors(path):
        saved = datasets.load_from_disk(str(path))
    parts = saved if isinstance(saved, Mapping) else {"train": saved}
    split = folder.part.take([folder.part.name]) or _preferred(folder, lambda: parts)
    if split not in parts:
        present = ", ".join(list(parts)[:8])
        raise ArenoError(f"{path} has no split '{split}', only {present}: add ::SPLIT.")
    return laid_out(parts[split], folder)


def _preferred(file: DataFile, present: Callable[[], Iterable[str]]) -> str:
    wanted = file.part.splits
    return (first_split(wanted, present(), file.path) if wanted else "") or "train"


def read_object(table: Any, name: str) -> Any:
    """Returns the rows of a pandas table or a `datasets.Dataset`, as plain Python values."""
    if hasattr(table, "iloc"):
        return _plain(table.astype(object).where(table.notna(), None).to_dict("records"))
    table = table.with_format(None)
    # A streamed dataset, or a dict of splits, is returned as it is, for core to refuse.
    has_rows = hasattr(table, "__len__") and not isinstance(table, Mapping)
    return ArrowRows(name, table) if has_rows else table


def as_dataset(rows: Iterable[Row]) -> Any:
    """Copies rows into a `datasets.Dataset`, for a loader that calls `map` or `filter` on them."""
    datasets = import_extra("datasets", "Using rows as a datasets.Dataset")
    rows = list(rows)
    keys = dict.fromkeys(key for row in rows for key in row)
    return datasets.Dataset.from_dict({key: [row.get(key) for row in rows] for key in keys})


def call(function: str, /, *arguments: Any, **options: Any) -> Any:
    """Calls the function of `datasets` that has this name."""
    return getattr(import_datasets(f"with {function}"), function)(*arguments, **options)


def _plain(value: Any) -> Any:
    """Returns `value` with lists in place of NumPy's arrays."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    return [*map(_plain, value)] if isinstance(value, list) else value
