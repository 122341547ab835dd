"""Recognises a misnamed file, or one that no reader takes, and says what to do with it."""

import re
from pathlib import Path

import filetype

from areno.plugin import ArenoError
from areno_data import ARCHIVES, COMPRESSED, DOCUMENTS, WORKBOOKS

_TO_TEXT = "Convert it to .txt or .md, as `{}` does."
_TO_ROWS = "Save its rows as JSON Lines or CSV, or read it with --dataset-loader-fn."
_PICKLE = "a pickle, which could run code. Load it yourself, and save its rows as JSON Lines."
_BY_START = {
    rb"version https://git-lfs": "a Git LFS pointer, and not the data. Run `git lfs pull`.",
    rb"\x80[\x02-\x05]": _PICKLE,
    rb"\x93NUMPY|\x89HDF": f"an array of NumPy or HDF5. {_TO_ROWS}",
    rb"PAR1": "a Parquet file. Give its name the suffix .parquet.",
    rb"ARROW1": "an Arrow file. Give its name the suffix .arrow.",
}
# A document may well start in any of these ways, so they only explain why other files failed.
_BY_TEXT = {
    rb"(?i)\s*<(!doctype html|html)": (
        "a web page. If it should be data, download it again from its raw link. To train on its "
        "text, convert it to .md, as `pandoc` does."
    ),
    rb"\s*<\?xml": f"XML. {_TO_ROWS}",
    rb"[\[\s]*\{\s*'": "Python's text for dicts. Write it with `json.dumps`, and not `str`.",
    rb"---\s*\n|(\w+:\s*\n\s*)?- \w+:\s": f"YAML. {_TO_ROWS}",
    rb"[\w \".-]+([,;\t|])[\w \".-]+(\1[\w \".-]*)*\r?\n.*\1": (
        "a table. Give its name the suffix .csv."
    ),
    rb"[\w#][^\0{]*\Z": "plain text. To train on it as a document, give its name the suffix .txt.",
}
_BY_KIND = {
    "pdf": "a PDF. " + _TO_TEXT.format("pdftotext"),
    **dict.fromkeys(
        ("doc", "docx", "odt", "rtf", "epub", "pptx"), "a document. " + _TO_TEXT.format("pandoc")
    ),
    "sqlite": f"an SQLite database. {_TO_ROWS}",
    **dict.fromkeys(("7z", "rar"), "an archive that is not read. Unpack it, and give the folder."),
}
_CONTAINERS = (*WORKBOOKS, *COMPRESSED, *ARCHIVES)


def refuse_other_format(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(8192).removeprefix(b"\xef\xbb\xbf")
    if what := _looks_like(start, path.suffix.lower()):
        raise ArenoError(f"{path} looks like {what}")


def _looks_like(start: bytes, suffix: str) -> str | None:
    patterns = _BY_START | ({} if suffix in (*DOCUMENTS, ".csv", ".tsv") else _BY_TEXT)
    is_binary = b"\0" in start and suffix not in (".parquet", ".arrow", ".feather")
    # Many of the library's signatures are two or three letters, with which a text may start.
    if (kind := filetype.guess(start)) and (is_binary or kind.extension in ("pdf", "rtf")):
        own = f".{kind.extension}"
        if kind.extension in _BY_KIND:
            return _BY_KIND[kind.extension]
        if own in _CONTAINERS:
            is_named = own == suffix or (own in (".zip", ".gz") and suffix in _CONTAINERS)
            return None if is_named else f"a {own} file. Give its name that suffix."
        if kind.mime.startswith("image/") and suffix not in DOCUMENTS:
            return "an image. Name your images in the `image` column of a CSV or JSON Lines file."
        if kind.mime.startswith("video/"):
            return "a video. Name your videos in the `video` column of a CSV or JSON Lines file."
    found = next((what for pattern, what in patterns.items() if re.match(pattern, start)), None)
    return None if found and found.endswith(f" {suffix}.") else found
