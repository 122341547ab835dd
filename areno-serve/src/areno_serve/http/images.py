"""Fetching a request's images and videos from their URLs. The server's own files are never read."""

import urllib.request
from typing import Any

from areno_serve.errors import ApiError

MAX_IMAGES, MAX_VIDEOS = 32, 4
_FETCH_TIMEOUT_S = 10


def visual_data(source: Any, may_fetch: bool, most_bytes: int) -> Any:
    """Returns a part's data, which for a video may be a list of frames."""
    if all(map(_is_data_url, source if isinstance(source, list) else [source])):
        return source
    if isinstance(source, list):
        raise ApiError("In a list of a video's frames, each must be a data: URL.", "messages")
    if not (may_fetch and isinstance(source, str) and source.startswith(("http://", "https://"))):
        others = " or an http(s) one" if may_fetch else ", unless the server has --fetch-images"
        raise ApiError(f"An image or a video must be a data: URL{others}.", "messages")
    try:
        with urllib.request.urlopen(source, timeout=_FETCH_TIMEOUT_S) as reply:
            data: bytes = reply.read(most_bytes + 1)
    except Exception as error:
        why = getattr(error, "code", type(error).__name__)  # an HTTP status, if there is one
        raise ApiError(f"An image or a video could not be fetched ({why}).", "messages") from error
    if len(data) > most_bytes:
        raise ApiError(
            f"An image or a video is over {most_bytes >> 20} MiB (--max-body-mb).", "messages"
        )
    return data


def _is_data_url(source: Any) -> bool:
    return isinstance(source, str) and source.startswith("data:")
