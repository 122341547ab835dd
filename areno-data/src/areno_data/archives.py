"""The readers of compressed files and archives. Each unpacks into a temporary folder."""

import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from xopen import xopen

from areno.internal import as_rows, available_bytes, read_file
from areno.plugin import ArenoError, DataFile, Row, Rows
from areno_data import ARCHIVES
from areno_data.arrow import read_errors
from areno_data.library import read_folder

MAX_MEMBERS = 1_000_000


class UnpackedRows(Rows):
    """The rows of an unpacked copy, under the name of the file that the user gave."""

    def __init__(self, packed: DataFile, copy: Path, scratch: TemporaryDirectory[str]) -> None:
        self._packed, self._copy = packed.path, copy
        self._scratch = scratch  # it lasts as long as the rows, which may name images in it
        file = replace(packed, path=copy, say=lambda text: packed.say(self._renamed(text)))
        with self._renaming():
            self._rows = as_rows(read_folder(file) if copy.is_dir() else read_file(file), str(copy))

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, index: int) -> Row:
        with self._renaming():
            return self._rows.row(index)

    def place(self, index: int) -> str:
        return self._renamed(self._rows.place(index))

    def folder(self, index: int) -> Path:
        inner = self._rows.folder(index)
        return self._packed.parent if inner == self._copy.parent else inner

    def is_padded(self, index: int) -> bool:
        return self._rows.is_padded(index)

    def _renamed(self, text: str) -> str:
        return text.replace(str(self._copy), str(self._packed))

    @contextmanager
    def _renaming(self) -> Iterator[None]:
        try:
            yield
        except ArenoError as error:
            raise ArenoError(self._renamed(str(error))) from error


def read_compressed(file: DataFile) -> Rows:
    scratch = TemporaryDirectory(prefix="areno-")
    copy, room = Path(scratch.name, file.path.stem), _room(scratch.name)
    with read_errors(file.path), xopen(file.path, "rb", threads=0) as source, copy.open("wb") as to:
        while block := source.read(1 << 20):
            _check_size(to.tell() + to.write(block), room)
    rows = UnpackedRows(file, copy, scratch)
    scratch.cleanup()  # readers hold their rows in memory
    return rows


def read_archive(file: DataFile) -> Rows:
    scratch = TemporaryDirectory(prefix="areno-")
    (copy := Path(scratch.name, file.path.name)).mkdir()
    unpack = _unzip if file.path.suffix.lower() == ".zip" else _untar
    with read_errors(file.path):
        unpack(file.path, copy, _room(scratch.name))
    return UnpackedRows(file, copy, scratch)


def _unzip(path: Path, folder: Path, room: int) -> None:
    with zipfile.ZipFile(path) as archive:
        members = [each for each in archive.infolist() if not _is_archive(each.filename)]
        _check_size(sum(each.file_size for each in members), room, len(members))
        archive.extractall(folder, members)


def _untar(path: Path, folder: Path, room: int) -> None:
    size = 0
    with tarfile.open(path) as archive:
        for count, member in enumerate(archive):
            _check_size(size := size + member.size, room, count)
            if member.isfile() and not _is_archive(member.name):  # a link could lead anywhere
                archive.extract(member, folder, set_attrs=False, filter="data")


def _is_archive(name: str) -> bool:
    """An archive within an archive is left packed, because it may hold itself."""
    return any(suffix.lower() in ARCHIVES for suffix in Path(name).suffixes)


def _room(scratch: str) -> int:
    return min(available_bytes(), shutil.disk_usage(scratch).free) // 2


def _check_size(size: int, room: int, members: int = 1) -> None:
    if size > room:
        raise ArenoError(
            f"it unpacks to over {room / 1e9:.1f} GB, half of the free memory or of the free space "
            "for temporary files. Unpack it yourself, and give a part of it."
        )
    if members > MAX_MEMBERS:
        raise ArenoError(f"it has over {MAX_MEMBERS:,} files. Unpack it yourself.")
