"""Reads the source of an image or a video, in each form that rows and requests give it."""

import base64
import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy

from areno.plugin import ArenoError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_PIXELS = 40_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def file_of(source: Any) -> Any:
    """Returns the bytes of a `data:` URL, or those or the path in a dict of `datasets`."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, str) and source.startswith("data:"):
        return base64.b64decode(source.partition(",")[2])
    if isinstance(source, str) and source.startswith("file://"):
        return unquote(source.removeprefix("file://"))
    if isinstance(source, str) and "://" in source:
        raise ValueError("URLs are not fetched. Give a file, or a data: URL")
    return source


def read_picture(source: Any) -> tuple["Picture", int]:
    """Returns the RGB picture in `source`, and a digest of its pixels. The source is a PIL image,
    an array, bytes, a `data:` URL, a path, or an image dict of `datasets`."""
    import PIL.Image
    import PIL.ImageOps

    try:
        if isinstance(source := file_of(source), numpy.ndarray):
            source = PIL.Image.fromarray(source)
        if not isinstance(source, PIL.Image.Image):
            file = io.BytesIO(source if isinstance(source, bytes) else Path(source).read_bytes())
            source = PIL.Image.open(file, formats=_FORMATS)
        if source.width * source.height > MAX_PIXELS:
            raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
        picture = PIL.ImageOps.exif_transpose(source)
        if picture.has_transparency_data:  # without its alpha, a drawing is often black on black
            paper = PIL.Image.new("RGBA", picture.size, "white")
            picture = PIL.Image.alpha_composite(paper, picture.convert("RGBA"))
        picture = picture.convert("RGB")
    except Exception as error:
        cause = (
            "not a PNG, JPEG, WebP, GIF or BMP"
            if isinstance(error, PIL.UnidentifiedImageError)
            else error
        )
        raise ArenoError(f"An image cannot be read: {cause}.") from error
    digest = hashlib.blake2b(f"{picture.size}".encode() + picture.tobytes(), digest_size=7)
    return picture, int.from_bytes(digest.digest())


def data_url(source: Any, kind: str = "image") -> Any:
    """Returns `source` as a `data:` URL, or a list of frames as a list of them. A file keeps its
    own bytes, because re-encoding a photograph as PNG would make it many times larger."""
    if isinstance(source, list | tuple):
        return [*map(data_url, source)]
    if isinstance(source, str) and source.startswith("data:"):
        return source
    source = file_of(source)
    if not isinstance(source, str | Path | bytes):
        read_picture(source)[0].save(file := io.BytesIO(), "PNG")
        source = file.getvalue()
    content = source if isinstance(source, bytes) else Path(source).read_bytes()
    return f"data:{kind}/*;base64,{base64.b64encode(content).decode()}"
