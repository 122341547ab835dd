"""Puts a row's `image` and `video` columns into its chats, from files beside the dataset."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from areno.internal import (
    VISUAL_CHAT_KEYS,
    VISUAL_COLUMNS,
    column_sources,
    is_file,
    is_named_as,
    kind_of,
    options_of,
    source_of,
    visual_parts,
    with_source,
)
from areno.plugin import ArenoError, Row, as_chat
from areno_models_common.sources import data_url


@dataclass(frozen=True)
class VisualRows:
    kinds: tuple[str, ...]  # those of "image" and "video" that the model takes

    def shown(self, row: Row, folder: Path) -> Row:
        """Puts the row's images at its empty image parts or `<image>` markers, or else before the
        first user message's text. It does the same for videos."""
        shown, given = dict(row), {kind: _sources(row, kind, folder) for kind in self.kinds}
        markers = self._markers(row, given)
        for key in VISUAL_CHAT_KEYS:
            if row.get(key) and (isinstance(row[key], list) or (key == "prompt" and markers)):
                chat = [m | {"content": _parts(m["content"], markers)} for m in as_chat(row[key])]
                if any(message["role"] == "user" for message in chat):
                    for kind, sources in reversed(given.items()):
                        _fill(chat, kind, sources, folder)
                    shown[key] = chat
        return shown

    def for_request(self, row: Row, folder: Path) -> Row:
        """Makes the row's prompt a chat that can go to an OpenAI endpoint as it is."""

        def sent(part: Row) -> Row:
            key, url = f"{kind_of(part)}_url", data_url(source_of(part), kind_of(part))
            return {"type": key, key: {"url": url}} | options_of(part)

        chat = self.shown(row, folder).get("prompt")
        if not (isinstance(chat, list) and visual_parts(chat)):
            return row
        for message in (message for message in chat if isinstance(message["content"], list)):
            message["content"] = [sent(p) if kind_of(p) else p for p in message["content"]]
        return row | {"prompt": chat}

    def for_json(self, row: Row) -> Row:
        """Writes what the row's visual columns hold in memory as `data:` URLs."""

        def written(source: Any, kind: str) -> Any:
            if isinstance(source, list):
                kind = "image" if all(map(_is_frame, source)) else kind
                return [written(each, kind) for each in source]
            data = source.get("bytes") if isinstance(source, Mapping) else source
            return data_url(data, kind) if isinstance(data, bytes) or _is_picture(data) else source

        keys = ((key, kind) for kind in self.kinds for key in VISUAL_COLUMNS[kind] if row.get(key))
        return row | {key: written(row[key], kind) for key, kind in keys}

    def _markers(self, row: Row, given: Mapping[str, list[Any]]) -> dict[str, str]:
        """Returns the kind that each marker in the row's text stands for."""
        markers = {f"<{kind}>": kind for kind, sources in given.items() if sources}
        if "video" in given and not row.keys().isdisjoint(VISUAL_COLUMNS["video"]):
            text = repr([row.get(key) for key in VISUAL_CHAT_KEYS])
            if "<video>" in text:  # if its cell is empty, the row is faulty
                return markers | {"<video>": "video"}
            if given["video"] and not given["image"]:
                return {"<image>": "video"}  # as in LLaVA-Video's rows
        return markers


def _sources(row: Row, kind: str, folder: Path) -> list[Any]:
    found = column_sources(row, kind, folder)
    return [found] if kind == "video" and found and all(map(_is_frame, found)) else found


def _is_frame(source: Any) -> bool:
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, str):
        return is_named_as(source, "image") and not is_named_as(source, "video")
    if isinstance(source, bytes):
        return source.startswith((b"\x89PNG", b"\xff\xd8")) or source[8:12] == b"WEBP"
    return _is_picture(source)


def _is_picture(source: Any) -> bool:
    return hasattr(source, "getpixel")  # it is PIL's


def _parts(content: Any, markers: Mapping[str, str]) -> Any:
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
    return [{"type": markers[s]} if s in markers else {"type": "text", "text": s} for s in spans]


def _fill(chat: list[Row], kind: str, given: list[Any], folder: Path) -> None:
    sources = [source_of(part) for part in visual_parts(chat) if kind_of(part) == kind]
    if not (places := sum(source is None for source in sources)):
        given = [each for each in given if not (isinstance(each, str | list) and each in sources)]
    if given and not places:
        first = next(message for message in chat if message["role"] == "user")
        text, places = first["content"], len(given)
        rest = [{"type": "text", "text": text}] if isinstance(text, str) else text
        first["content"] = [{"type": kind}] * places + rest
    if places != len(given):
        raise ArenoError(f"the row has {len(given)} {kind}s, and places for {places}.")
    spare = iter(given)

    def filled(part: Row) -> Row:
        if source_of(part) is None:  # a cell may be a source, or the fields of a part
            is_part = isinstance(cell := next(spare), Mapping) and not cell.get("bytes")
            part = {**cell, **part} if is_part else part | {kind: cell}
        return with_source(part, _located(source_of(part), folder))

    for message in (message for message in chat if isinstance(message["content"], list)):
        message["content"] = [filled(p) if kind_of(p) == kind else p for p in message["content"]]


def _located(source: Any, folder: Path) -> Any:
    if isinstance(source, list):
        return [_located(frame, folder) for frame in source]
    if isinstance(source, Mapping) and not source.get("bytes"):
        source = source.get("path")
    is_path = isinstance(source, str) and not source.startswith("data:") and "://" not in source
    return str(folder / source) if is_path and is_file(folder / source) else source
