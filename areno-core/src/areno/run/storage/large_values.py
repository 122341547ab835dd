"""Stores each image, video or long text of the samples once, in a file named by its content."""

import base64
import binascii
import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from areno.base.files import write_file

VALUES_FOLDER = "values"
_LONGEST_TEXT, _KEPT_CHARACTERS = 100_000, 2000
_LARGEST_INLINE = 1000  # bytes of an image
_DATA_URL = re.compile(r"data:[\w.+-]+/[\w.+*-]+;base64,")
_SUFFIXES = {b"\x89PNG": ".png", b"\xff\xd8": ".jpg", b"GIF8": ".gif", b"(?s)RIFF.{4}W": ".webp"}
_SUFFIXES |= {b"(?s).{4}ftyp": ".mp4", b"\x1aE\xdf\xa3": ".webm", b"RIFF": ".avi"}


def stored_apart(value: Any, run: Path) -> Any:
    """Returns `value` with a path, relative to `run`, in place of each image or very long text."""
    if isinstance(value, Mapping):
        return {key: stored_apart(inner, run) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [stored_apart(inner, run) for inner in value]
    if not (isinstance(value, str | bytes) and len(value) > _LARGEST_INLINE):
        return value
    if isinstance(value, str) and (head := _DATA_URL.match(value)):
        with suppress(binascii.Error, ValueError):
            value = base64.b64decode(value[head.end() :])
    if isinstance(value, bytes):
        suffix = next((s for start, s in _SUFFIXES.items() if re.match(start, value)), ".bin")
        return _store(value, suffix, run)
    if len(value) <= _LONGEST_TEXT:
        return value
    path = _store(value.encode(errors="backslashreplace"), ".txt", run)
    return f"{value[:_KEPT_CHARACTERS]} [... the whole text is in {path}]"


def _store(content: bytes, suffix: str, run: Path) -> str:
    name = f"{VALUES_FOLDER}/{hashlib.sha256(content).hexdigest()[:24]}{suffix}"
    with suppress(OSError):  # the log's own write will report why
        if not (path := run / name).exists():
            path.parent.mkdir(exist_ok=True)
            write_file(path, content, overwrite=True)
    return name
