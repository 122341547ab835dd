"""Image columns. A row's `image` or `images` go into its chats, from files beside the dataset."""

import os
import re
from pathlib import Path
from typing import Any

from areno.base.errors import ArenoError
from areno.chat.chat import as_chat
from areno.chat.images import data_url, images_in, is_image, limits_of
from areno.data.rows import Row

_CHAT_KEYS = ("prompt", "messages", "chosen", "rejected")
_MARKER = "<image>"
_FILE = re.compile(
    r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?|svg|avif|heic)($|\?)", re.IGNORECASE
)


def column_images(row: Row, folder: Path) -> list[Any]:
    """Returns the row's images, or none if the column holds other data, such as a Docker image."""
    found = row.get("images") or row.get("image") or []
    found = found if isinstance(found, list) else [found]
    are_images = found and (
        any(
            not isinstance(each, str) or _FILE.search(each) or _is_file(folder / each)
            for each in found
        )
        or any(_MARKER in repr(row.get(key)) for key in _CHAT_KEYS)
    )
    return found if are_images else []


def with_images(row: Row, folder: Path) -> Row:
    """Puts the row's images at its empty image parts or `<image>` markers, or else before the first
    user message's text."""
    shown, images = dict(row), column_images(row, folder)
    for key in _CHAT_KEYS:
        if row.get(key) and (isinstance(row[key], list) or (key == "prompt" and images)):
            chat = as_chat(row[key])
            if any(message["role"] == "user" for message in chat):
                shown[key] = _filled(chat, images, folder)
    return shown


def shows_images(row: Row) -> bool:
    return any([*images_in(row[key])] for key in _CHAT_KEYS if isinstance(row.get(key), list))


def with_data_urls(row: Row, folder: Path) -> Row:
    """Turns a prompt with images into a chat that can be sent to an OpenAI endpoint as it is."""
    chat = with_images(row, folder).get("prompt")
    if not (isinstance(chat, list) and shows_images({"prompt": chat})):
        return row
    for message in (message for message in chat if isinstance(message["content"], list)):
        message["content"] = [
            {"type": "image_url", "image_url": {"url": data_url(p["image"])}} | limits_of(p)
            if is_image(p)
            else p
            for p in message["content"]
        ]
    return row | {"prompt": chat}


def _filled(chat: list[Row], images: list[Any], folder: Path) -> list[Row]:
    chat = [message | {"content": _parts(message["content"], bool(images))} for message in chat]
    sources = list(images_in(chat))
    if None not in sources:
        named = {source for source in sources if isinstance(source, str)}
        images = [each for each in images if not (isinstance(each, str) and each in named)]
    if images and None not in sources:
        first = next(message for message in chat if message["role"] == "user")
        text = first["content"]
        rest = [{"type": "text", "text": text}] if isinstance(text, str) else text
        first["content"] = [{"type": "image"}] * len(images) + rest
        sources = list(images_in(chat))
    if sources.count(None) != len(images):
        raise ArenoError(f"the row has {len(images)} images, and places for {sources.count(None)}.")
    spare = iter(images)
    found = iter(
        [_located(next(spare) if source is None else source, folder) for source in sources]
    )
    for message in (message for message in chat if isinstance(message["content"], list)):
        parts = message["content"]
        message["content"] = [
            {"type": "image", "image": next(found)} | limits_of(p) if is_image(p) else p
            for p in parts
        ]
    return chat


def _parts(content: Any, has_images: bool) -> Any:
    if isinstance(content, list):
        # Arrow gives each part every other part's keys, and templates look for an `image` key.
        return [
            {k: v for k, v in p.items() if v is not None} if isinstance(p, dict) else p
            for p in content
        ]
    if not (has_images and isinstance(content, str) and _MARKER in content):
        return content
    spans = filter(None, re.split(f"({_MARKER})", content))
    return [
        {"type": "image"} if each == _MARKER else {"type": "text", "text": each} for each in spans
    ]


def _located(source: Any, folder: Path) -> Any:
    is_path = isinstance(source, str) and not source.startswith("data:") and "://" not in source
    return str(folder / source) if is_path and _is_file(folder / source) else source


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path raises if a name is too long)
