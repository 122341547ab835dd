"""Documents and other attachments in a message. A model is shown their text and visual parts."""

import base64
import mimetypes
from collections.abc import Mapping
from typing import Any

from areno.base.errors import ArenoError

# These are Anthropic's, OpenAI's and MCP's parts that may hold text.
_DOCUMENTS = ("document", "search_result", "file", "input_file", "resource")
_MEDIA = ("image", "audio", "video")
_PAYLOAD_KEYS = ("file_data", "file_id", "file_url", "image_url", "mimeType", "mime_type")
_TEXT_FORMATS = ("json", "xml", "yaml")


def is_attachment(part: Any) -> bool:
    """Returns whether `part` is an API's attachment, and not a tool's data that has a `type`."""
    if not isinstance(part, Mapping):
        return False
    kind = str(part.get("type"))
    if kind == "search_result":
        return isinstance(part.get("content"), list)
    if kind not in _DOCUMENTS and kind.removeprefix("input_").removesuffix("_url") not in _MEDIA:
        return False
    inner_keys = (*_PAYLOAD_KEYS, "type", "data", "url", "uri")
    return any(map(part.get, _PAYLOAD_KEYS)) or any(map(_inner(part).get, inner_keys))


def opened(part: Any) -> list[Any]:
    """Returns a document's title and the texts and parts that it holds, or else `[part]`."""
    if not (isinstance(part, Mapping) and part.get("type") in _DOCUMENTS):
        return [part]
    fields = {**part, **_inner(part)}
    head = (fields.get(key) for key in ("title", "filename", "uri", "source", "context"))
    content = _content_of(fields, part["type"])
    body = content if isinstance(content, list) else [content]
    return [*(text for text in head if text and isinstance(text, str)), *body]


def _inner(part: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the object in which `part` has its payload, which is empty if `part` is flat."""
    values = part.get("source"), part.get(part["type"])
    return next((value for value in values if isinstance(value, Mapping)), {})


def _content_of(fields: Mapping[str, Any], kind: str) -> Any:
    for key in ("content", "text", "data") if fields["type"] == "text" else ("content", "text"):
        if fields.get(key) is not None:
            return fields[key]
    data = str(_first(fields, "data", "file_data", "blob", "base64"))
    media_type = _first(fields, "media_type", "mimeType", "mime_type")
    if data.startswith("data:"):
        media_type, _, data = data.removeprefix("data:").partition(";base64,")
    media_type = str(media_type or mimetypes.guess_type(str(fields.get("filename")))[0] or "")
    if not (data and (media_type.startswith("text/") or media_type.endswith(_TEXT_FORMATS))):
        held = f"is {media_type!r:.60}" if data and media_type else "holds no text"
        raise ArenoError(f"a part of type '{kind}' {held}, and only text is read. Send its text.")
    try:
        return base64.b64decode(data, validate=True).decode()
    except ValueError as error:
        raise ArenoError(f"a part of type '{kind}' is not UTF-8 text in base64.") from error


def _first(fields: Mapping[str, Any], *keys: str) -> Any:
    return next(filter(None, map(fields.get, keys)), "")
