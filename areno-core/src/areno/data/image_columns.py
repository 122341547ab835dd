"""A row's `image` and `video` columns go into its chats, from files beside the dataset."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from areno.base.errors import ArenoError
from areno.chat.chat import as_chat
from areno.chat.images import data_url, kind_of, options_of, source_of, visual_parts, with_source
from areno.data.rows import Row

VISUAL_COLUMNS = {"image": ("images", "image"), "video": ("videos", "video")}
_CHAT_KEYS = ("prompt", "messages", "chosen", "rejected")
_SUFFIXES = {
    "image": "png|jpe?g|webp|gif|bmp|tiff?|svg|avif|heic",
    "video": "mp4|m4v|mov|mkv|webm|avi|gif|mpe?g|flv|wmv|ogv|3gp",
}


def column_sources(row: Row, kind: str, folder: Path) -> list[Any]:
    """Returns the row's images or videos, or none if the column holds other data, such as a Docker
    image's name."""
    found: Any = next(filter(None, map(row.get, VISUAL_COLUMNS[kind])), [])
    found = found if isinstance(found, list) else [found]
    if kind == "video" and found and all(map(_is_frame, found)):
        return [found]
    are_sources = any(_is_source(each, kind, folder) for each in found) or (
        found and any(f"<{kind}>" in repr(row.get(key)) for key in _CHAT_KEYS)
    )
    return found if are_sources else []


def with_visuals(row: Row, folder: Path, kinds: Iterable[str]) -> Row:
    """Puts the row's images at its empty image parts or `<image>` markers, or else before the first
    user message's text. It does the same for videos, if they are among `kinds`."""
    shown, given = dict(row), {kind: column_sources(row, kind, folder) for kind in kinds}
    markers = [f"<{kind}>" for kind, sources in given.items() if sources]
    for key in _CHAT_KEYS if given else ():
        if row.get(key) and (isinstance(row[key], list) or (key == "prompt" and markers)):
            chat = [m | {"content": _parts(m["content"], markers)} for m in as_chat(row[key])]
            if any(message["role"] == "user" for message in chat):
                for kind, sources in reversed(given.items()):
                    _fill(chat, kind, sources, folder)
                shown[key] = chat
    return shown


def kinds_shown(row: Row) -> set[str]:
    chats = (row[key] for key in _CHAT_KEYS if isinstance(row.get(key), list))
    return {kind_of(part) for chat in chats for part in visual_parts(chat)}


def with_data_urls(row: Row, folder: Path, kinds: Iterable[str]) -> Row:
    """Turns a prompt with visual parts into a chat that can go to an OpenAI endpoint as it is."""

    def for_request(part: Row) -> Row:
        key, url = f"{kind_of(part)}_url", data_url(source_of(part), kind_of(part))
        return {"type": key, key: {"url": url}} | options_of(part)

    chat = with_visuals(row, folder, kinds).get("prompt")
    if not (isinstance(chat, list) and visual_parts(chat)):
        return row
    for message in (message for message in chat if isinstance(message["content"], list)):
        message["content"] = [for_request(p) if kind_of(p) else p for p in message["content"]]
    return row | {"prompt": chat}


def _fill(chat: list[Row], kind: str, given: list[Any], folder: Path) -> None:
    sources = [source_of(part) for part in visual_parts(chat) if kind_of(part) == kind]
    if not (places := sources.count(None)):
        given = [each for each in given if not (isinstance(each, str | list) and each in sources)]
    if given and not places:
        first = next(message for message in chat if message["role"] == "user")
        text, places = first["content"], len(given)
        rest = [{"type": "text", "text": text}] if isinstance(text, str) else text
        first["content"] = [{"type": kind}] * places + rest
    if places != len(given):
        raise ArenoError(f"the row has {len(given)} {kind}s, and places for {places}.")
    spare = iter(given)
    for message in (message for message in chat if isinstance(message["content"], list)):
        message["content"] = [
            with_source(p, _located(source_of(p) or next(spare), folder))
            if kind_of(p) == kind
            else p
            for p in message["content"]
        ]


def _parts(content: Any, markers: list[str]) -> Any:
    """Returns `content` with an empty visual part for each of the `markers` in its text."""
    if isinstance(content, list):
        # Arrow gives each part every other part's keys, and templates look for an `image` key.
        return [
            {k: v for k, v in p.items() if v is not None} if isinstance(p, dict) else p
            for p in content
        ]
    if not (isinstance(content, str) and any(marker in content for marker in markers)):
        return content
    spans = filter(None, re.split(f"({'|'.join(markers)})", content))
    return [{"type": s[1:-1]} if s in markers else {"type": "text", "text": s} for s in spans]


def _is_source(value: Any, kind: str, folder: Path) -> bool:
    if not isinstance(value, str):
        return not isinstance(value, int | float)
    return _is_named_as(value, kind) or _is_file(folder / value)


def _is_frame(value: Any) -> bool:
    if not isinstance(value, str):
        return hasattr(value, "getpixel")  # a PIL image
    return _is_named_as(value, "image") and not _is_named_as(value, "video")


def _is_named_as(name: str, kind: str) -> bool:
    return bool(re.search(rf"^data:{kind}/|\.({_SUFFIXES[kind]})($|\?)", name, re.IGNORECASE))


def _located(source: Any, folder: Path) -> Any:
    if isinstance(source, list):
        return [_located(frame, folder) for frame in source]
    is_path = isinstance(source, str) and not source.startswith("data:") and "://" not in source
    return str(folder / source) if is_path and _is_file(folder / source) else source


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path raises if a name is too long)
