"""The safetensors files of a checkpoint's training state.

Each rank writes its own pieces to `rank_R_N.safetensors`. A file's metadata has one entry,
`pieces`, which is JSON: for each tensor's name, its `offsets` and the shape of the `whole`. The
files are small, so saving or loading passes one file's worth at a time through the host's memory.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from areno.base.errors import ArenoError
from areno.distributed.group import Group
from areno.learner import state_format_1
from areno.learner.pieces import Piece, StoredPiece, fill

_FILE_BYTES = 128 << 20
_FILES = "rank_*.safetensors"
_PIECES = "pieces"


def write_pieces(pieces: Mapping[str, Piece], ranks: Group, folder: Path) -> None:
    """Every rank calls this. If any cannot write, all raise `OSError`."""
    places = {(name, *piece.offsets, *piece.tensor.shape) for name, piece in pieces.items()}
    if not ranks.rank:
        with suppress(OSError):  # writing then fails too, and tells every rank
            for stale in folder.glob(_FILES):
                stale.unlink()
    # Of the ranks that hold the same piece, the first writes it.
    own = {name for name, *_ in places.difference(*ranks.objects(places)[: ranks.rank])}
    fault = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number, bucket in enumerate(_buckets({n: p for n, p in pieces.items() if n in own})):
            # The run flushes its checkpoint itself, but cannot flush another machine's writes.
            _write(bucket, folder / f"rank_{ranks.rank}_{number}.safetensors", ranks.rank > 0)
    except (OSError, SafetensorError) as error:  # safetensors wraps I/O errors
        fault = f"Cannot write {folder}: {error}"
    if first := next(filter(None, ranks.objects(fault)), None):
        raise OSError(first)


def _buckets(pieces: Mapping[str, Piece]) -> Iterator[dict[str, Piece]]:
    """Groups the pieces into files. One that is larger than a file is cut by rows, and no two of
    its cuts fit in the same file."""
    bucket: dict[str, Piece] = {}
    size = 0
    for name, piece in pieces.items():
        first, *others = piece.offsets
        for rows in piece.tensor.split(max(1, _FILE_BYTES // piece.tensor[0].nbytes)):
            if bucket and size + rows.nbytes > _FILE_BYTES:
                yield bucket
                bucket, size = {}, 0
            bucket[name] = Piece(rows, [first, *others], piece.whole)
            first, size = first + len(rows), size + rows.nbytes
    if bucket:
        yield bucket


def _write(pieces: Mapping[str, Piece], path: Path, sync: bool) -> None:
    places = {name: {"offsets": p.offsets, "whole": p.whole} for name, p in pieces.items()}
    tensors = {name: piece.tensor.cpu().contiguous() for name, piece in pieces.items()}
    path.touch()
    mode = path.stat().st_mode  # the library ignores the umask
    save_file(tensors, path, {_PIECES: json.dumps(places)})
    with suppress(OSError):  # some file systems have no modes
        path.chmod(mode)
    if sync:
        with path.open("rb") as file:
            os.fsync(file.fileno())


def stored_pieces(folder: Path) -> dict[str, list[StoredPiece]]:
    """Lists every rank's pieces by their tensor's name, reading no values."""
    paths = sorted(folder.glob(_FILES))
    if not paths and (folder / state_format_1.INDEX_FILE).exists():
        return state_format_1.stored_pieces(folder)
    # A mapped file would count towards this process's memory.
    opened = lru_cache(maxsize=16)(partial(safe_open, framework="pt", backend="pread"))

    def read(path: Path, name: str) -> Tensor:
        try:
            return opened(path).get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise ArenoError(f"Cannot read {path}: {error}") from error

    found = defaultdict(list)
    for path in paths:
        try:
            for name, place in json.loads(opened(path).metadata()[_PIECES]).items():
                box = opened(path).get_slice(name).get_shape(), place["offsets"], place["whole"]
                found[name].append(StoredPiece(*box, partial(read, path, name)))
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            raise ArenoError(f"Cannot read {path}: {error}") from error
    return dict(found)


def whole_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Yields each stored tensor by name, put together in fp32."""
    for name, stored in stored_pieces(folder).items():
        if not fill(Piece.all_of(tensor := torch.empty(*stored[0].whole)), stored):
            raise ArenoError(f"{folder} lacks a part of {name}.")
        yield name, tensor
