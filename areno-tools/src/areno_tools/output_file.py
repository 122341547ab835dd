"""The JSONL file that `areno eval` or `areno generate` appends to."""

import fcntl
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from areno.internal import open_log, refuse_inside_run
from areno.plugin import ArenoError


@contextmanager
def held_output(path: Path) -> Iterator[BinaryIO]:
    """Opens `path` at its end, and locks it against other commands. A new file that gets no line
    is removed again."""
    refuse_inside_run(path)
    is_new, absolute = not path.exists(), path.absolute()
    if path.is_symlink() or not (path.parent.is_dir() and (is_new or path.is_file())):
        raise ArenoError(f"--output {path} must be a file, and no link, in a folder that exists.")
    with io.BufferedWriter(open_log(path)) as file:
        with suppress(OSError):  # some file systems have no locks
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ArenoError(
                    f"Another command is writing {path}. Wait for it, or choose another --output."
                ) from None
        file.seek(0, io.SEEK_END)
        try:
            yield file
        finally:
            if is_new and not file.tell():
                absolute.unlink(missing_ok=True)
