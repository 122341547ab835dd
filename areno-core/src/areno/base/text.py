"""Text files in the encodings that editors and spreadsheets save, and text for terminals."""

import json
import re
from pathlib import Path

from areno.base.errors import ArenoError, did_you_mean

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Drops control characters. A row may hold escape codes, which a terminal would obey."""
    return _CONTROL.sub("", text)


def require_file(path: Path, what: str) -> None:
    if path.is_dir():
        raise ArenoError(f"The {what} {path} is a folder. Give a file.")
    if not path.exists():
        neighbours = (other.name for other in path.parent.glob("*") if other.is_file())
        raise ArenoError(f"The {what} {path} does not exist.{did_you_mean(path.name, neighbours)}")


def read_text(path: Path, what: str) -> str:
    """Returns the file's text, without a byte-order mark and with line feeds as line endings."""
    require_file(path, what)
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ArenoError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise ArenoError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
