"""The readers of Parquet and Arrow files, and the rows of a `datasets.Dataset`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from areno.internal import Listed
from areno.plugin import ArenoError, DataFile, Row, import_extra

_BATCH_ROWS, _BATCH_BYTES = 4096, 64 << 20


class ArrowRows(Listed):
    """The rows of a `datasets.Dataset`. Iteration decodes them in batches, which is much faster."""

    def __init__(self, name: str, table: Any) -> None:
        super().__init__(name, _with_video_files(table))
        row_bytes = table.data.nbytes // max(1, table.data.num_rows)
        self._batch_rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES // (1 + row_bytes))

    def __iter__(self) -> Iterator[Row]:
        return chain.from_iterable(map(self._batch, range(0, len(self), self._batch_rows)))

    def is_padded(self, index: int) -> bool:
        return True

    def _batch(self, start: int) -> Iterator[Row]:
        try:
            batch = self._rows[start : start + self._batch_rows]
        except Exception:  # read one by one, only the rows that cannot be decoded raise
            return map(self.row, range(len(self))[start : start + self._batch_rows])
        return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def _with_video_files(table: Any) -> Any:
    """Makes video columns give their files. `datasets` would need torchcodec to decode them."""

    def undecoded(feature: dict[str, Any]) -> dict[str, Any]:
        return feature | {"decode": False} if feature.get("_type") == "Video" else feature

    features = table.features
    wanted = features.from_dict(json.loads(json.dumps(features.to_dict()), object_hook=undecoded))
    for name in (name for name in features if features[name] != wanted[name]):
        table = table.cast_column(name, wanted[name])
    return table


def read_parquet(file: DataFile) -> Any:
    datasets = import_datasets(file.path)
    import pyarrow.parquet

    with read_errors(file.path):
        return datasets.Dataset(pyarrow.parquet.read_table(file.path))


def read_arrow(file: DataFile) -> Any:
    datasets = import_datasets(file.path)
    import pyarrow.ipc

    with read_errors(file.path):
        mapped = pyarrow.memory_map(str(file.path))
        is_stream = mapped.read_at(6, 0) != b"ARROW1"
        reader = pyarrow.ipc.open_stream(mapped) if is_stream else pyarrow.ipc.open_file(mapped)
        return datasets.Dataset(reader.read_all())


def import_datasets(name: object) -> Any:
    return import_extra("datasets", f"Reading {name}")


@contextmanager
def read_errors(name: object) -> Iterator[None]:
    """Turns a library's exception into a one-line error that names the dataset."""
    try:
        yield
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ArenoError(f"Cannot read the dataset {name}: {cause}") from error
