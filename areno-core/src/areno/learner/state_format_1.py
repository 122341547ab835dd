"""Reads the training state of format version 1, without running any code that its files name.

`torch.distributed.checkpoint` wrote that format: a pickled index, and files in which each piece is
a stretch of bytes from `torch.save`.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from areno.base.errors import ArenoError
from areno.learner.pieces import StoredPiece

INDEX_FILE = ".metadata"
_ALLOWED = {
    "torch": "Size float32 bfloat16 float16 int8 uint8",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": (
        "Metadata MetadataIndex StorageMeta TensorStorageMetadata ChunkStorageMetadata "
        "TensorProperties _MEM_FORMAT_ENCODING"
    ),
    "pathlib": "PosixPath WindowsPath",
    "pathlib._local": "PosixPath WindowsPath",  # Python 3.13's name for the module
}


class _StandIn:
    """Takes the place of every class and function in an index, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_StandIn]:
        if name not in _ALLOWED.get(module, "").split():
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return _StandIn


def stored_pieces(folder: Path) -> dict[str, list[StoredPiece]]:
    found = defaultdict(list)
    with _refusing(path := folder / INDEX_FILE), path.open("rb") as file:
        index = _IndexUnpickler(file).load().state
        files = {each.name: each for each in folder.glob("*.distcp")}
        places = {
            (key.state["fqn"], _size(key.state["offset"])): place.state
            for key, place in index["storage_data"].items()
        }
        for name, tensor in index["state_dict_metadata"].items():
            for chunk in tensor.state["chunks"]:
                shape, offsets = _size(chunk.state["sizes"]), _size(chunk.state["offsets"])
                place = places[name, offsets]
                if (data := files.get(place["relative_path"])) is None:
                    raise ValueError(f"{place['relative_path']} is not a file beside it")
                read = partial(_read, data, place["offset"], place["length"], shape)
                found[name].append(StoredPiece(shape, offsets, _size(tensor.state["size"]), read))
    return dict(found)


def _size(stand_in: _StandIn) -> torch.Size:
    return torch.Size(*stand_in.arguments)


def _read(path: Path, start: int, length: int, shape: Sequence[int]) -> Tensor:
    with _refusing(path), path.open("rb") as file:
        file.seek(start)
        try:
            tensor = torch.load(io.BytesIO(file.read(length)), "cpu", weights_only=True)
        except pickle.UnpicklingError:  # torch's own message advises loading it unsafely
            tensor = None
        if not (isinstance(tensor, Tensor) and tensor.shape == shape):
            raise ValueError(f"its item at byte {start} is not a plain tensor of shape {[*shape]}")
        return tensor


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ArenoError(
            f"{path} is not as AReno saves it: {error}. Nothing in it was run. Restore the file, "
            "or start a new run from the checkpoint with --ckpt."
        ) from error
