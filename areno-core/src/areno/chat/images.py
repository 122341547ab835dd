"""Images in messages: finding and reading them."""

import base64
import hashlib
import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from areno.base.errors import ArenoError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_PIXELS = 40_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_LIMIT_KEYS = ("min_pixels", "max_pixels")


class ImageExpander(Protocol):
    """What core needs of a family's `ImageReader`, which areno-models-common defines."""

    @property
    def placeholder(self) -> int: ...

    @property
    def expand(self) -> Callable[..., list[int]]: ...


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url", "input_image")


def image_parts(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    contents = (message.get("content") for message in messages)
    return [part for each in contents if isinstance(each, list) for part in each if is_image(part)]


def images_in(messages: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
    for part in image_parts(messages):
        source = next((part[k] for k in ("image", "image_url", "url", "path") if part.get(k)), None)
        yield source["url"] if isinstance(source, Mapping) and "url" in source else source


def limits_of(part: Mapping[str, Any]) -> dict[str, int]:
    """Returns the `min_pixels` and `max_pixels` that an image part has, or its `image_url`."""
    fields = {**url, **part} if isinstance(url := part.get("image_url"), Mapping) else part
    given = {key: fields[key] for key in _LIMIT_KEYS if fields.get(key) is not None}
    for key, value in given.items():
        if not (isinstance(value, int | float) and 1 <= value < math.inf):
            raise ArenoError(f"an image's '{key}' is {value!r:.40}. Give a number of pixels.")
    return {key: min(int(value), MAX_PIXELS) for key, value in given.items()}


def read_picture(source: Any) -> tuple["Picture", int]:
    """Returns the RGB picture in `source`, and a digest of its pixels. The source is a PIL image,
    bytes, a `data:` URL, a path, or an image dict of `datasets`."""
    import PIL.Image
    import PIL.ImageOps

    try:
        if isinstance(source, Mapping):
            source = source.get("bytes") or source.get("path")
        if isinstance(source, str) and source.startswith("data:"):
            source = base64.b64decode(source.partition(",")[2])
        elif isinstance(source, str) and "://" in source:
            raise ValueError("URLs are not fetched. Give a file, or a data: URL")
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


def data_url(source: Any) -> str:
    """Returns `source` as a `data:` URL. A file keeps its own bytes, because re-encoding a
    photograph as PNG would make it many times larger."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, str) and source.startswith("data:"):
        return source
    if not isinstance(source, str | Path | bytes):
        read_picture(source)[0].save(file := io.BytesIO(), "PNG")
        source = file.getvalue()
    content = source if isinstance(source, bytes) else Path(source).read_bytes()
    return f"data:image/*;base64,{base64.b64encode(content).decode()}"
