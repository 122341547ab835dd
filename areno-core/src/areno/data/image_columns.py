"""Finds the images and videos in a row's columns. A model's `VisualRows` puts them in its chats."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from areno.chat.images import kind_of, visual_parts
from areno.chat.messages import unpacked
from areno.data.layouts import is_chat
from areno.data.rows import Row

VISUAL_COLUMNS = {"image": ("images", "image"), "video": ("videos", "video")}
VISUAL_CHAT_KEYS = ("prompt", "messages", "chosen", "rejected")  # those that may show one
_SUFFIXES = {
    "image": "png|jpe?g|webp|gif|bmp|tiff?|svg|avif|heic",
    "video": "mp4|m4v|mov|mkv|webm|avi|gif|mpe?g|flv|wmv|ogv|3gp",
}


def column_of(row: Row, kind: str) -> str | None:
    return next(filter(row.get, VISUAL_COLUMNS[kind]), None)


def column_sources(row: Row, kind: str, folder: Path) -> list[Any]:
    """Returns the row's images or videos, or none if the column holds other data, such as a Docker
    image's name."""
    if not (column := column_of(row, kind)):
        return []
    found = unpacked(row[column], column) if _is_json_list(row[column]) else row[column]
    found = found if isinstance(found, list) else [found]
    is_marked = any(f"<{kind}>" in repr(row.get(key)) for key in VISUAL_CHAT_KEYS)
    return found if is_marked or any(_is_source(each, kind, folder) for each in found) else []


def kinds_shown(row: Row) -> set[str]:
    chats = (row[key] for key in VISUAL_CHAT_KEYS if is_chat(row.get(key)))
    return {kind_of(part) for chat in chats for part in visual_parts(chat)}


def is_named_as(name: str, kind: str) -> bool:
    return bool(re.search(rf"^data:{kind}/|\.({_SUFFIXES[kind]})($|\?)", name, re.IGNORECASE))


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path raises if a name is too long)


def _is_json_list(cell: Any) -> bool:
    return isinstance(cell, str) and cell.startswith('["') and cell.endswith('"]')


def _is_source(value: Any, kind: str, folder: Path) -> bool:
    if isinstance(value, str):  # a list of images may be a video
        return is_named_as(value, kind) or is_named_as(value, "image") or is_file(folder / value)
    if isinstance(value, Mapping):
        return any(map(value.get, ("bytes", "path", "url", kind)))
    return not isinstance(value, int | float)
