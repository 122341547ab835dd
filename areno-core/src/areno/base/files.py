"""Atomic writes. Every output appears whole or not at all, and no write follows a link."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from areno.base.errors import ArenoError

DRAFT_PREFIX = ".areno-draft-"


@contextmanager
def staged(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yields a new path at which to make a file, a folder or a link. When the block ends, that is
    synced to the disk and becomes `path` in one move.

    Without `overwrite`, `path` must be free or an empty folder. With it, a file or a link at
    `path` is replaced, and a link's target is left alone. The caller must know that it is ours.
    """
    if not overwrite:
        refuse_taken(path)
    with scratch_in(path.parent) as scratch:
        yield (draft := scratch / path.name)
        for each in (*draft.rglob("*"), draft) if not draft.is_symlink() else ():
            flush(each)
        if not overwrite:
            refuse_taken(path)
        draft.replace(path)
    flush(path.parent)


def write_file(path: Path, content: str | bytes, overwrite: bool = False) -> None:
    with staged(path, overwrite) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def open_log(path: Path) -> BinaryIO:
    """Opens a file to append to, without a buffer. Raises `OSError` if it is a link."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW, 0o666)

    return open(path, "ab", buffering=0, opener=opener)


def remove(path: Path) -> None:
    """Moves `path` away before deleting it, so that a crash leaves no part under its name."""
    with scratch_in(path.parent) as scratch:
        path.rename(scratch / path.name)


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    scratch = Path(tempfile.mkdtemp(prefix=DRAFT_PREFIX, dir=folder))
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def remove_drafts(folder: Path) -> None:
    """Removes what a killed writer left in `folder`, which the caller must hold."""
    for scratch in folder.glob(f"{DRAFT_PREFIX}*"):
        shutil.rmtree(scratch, ignore_errors=True)


def refuse_taken(path: Path) -> None:
    if path.is_symlink() or (path.exists() and not (path.is_dir() and not any(path.iterdir()))):
        raise ArenoError(f"{path} exists, and is left as it is. Choose another name.")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # as on some mounts
            raise
    finally:
        os.close(descriptor)
