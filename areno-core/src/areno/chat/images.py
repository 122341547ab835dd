"""Images and videos in messages, which together are the visual parts: finding and reading them."""

import base64
import hashlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from areno.base.errors import ArenoError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_PIXELS = 40_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_KINDS = {form.format(k): k for k in ("image", "video") for form in ("{}", "{}_url", "input_{}")}


class ImageExpander(Protocol):
    """What core needs of a family's `ImageReader`, which areno-models-common defines."""

    @property
    def kinds(self) -> tuple[str, ...]: ...

    @property
    def placeholders(self) -> list[int]: ...

    @property
    def expand(self) -> Callable[..., list[int]]: ...


def kind_of(part: Any) -> str:
    """Returns "image" or "video" for a visual part, and "" for any other."""
    return _KINDS.get(str(part.get("type")), "") if isinstance(part, Mapping) else ""


def is_visual(part: Any) -> bool:
    return bool(kind_of(part))


def visual_parts(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    contents = (message.get("content") for message in messages)
    return [part for each in contents if isinstance(each, list) for part in each if is_visual(part)]


def visuals_in(messages: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
    return map(source_of, visual_parts(messages))


def source_of(part: Mapping[str, Any]) -> Any:
    """Returns a visual part's file or data, or None. A video may be a list of its frames."""
    source = next(filter(None, map(part.get, _source_keys(part))), None)
    return source["url"] if isinstance(source, Mapping) and "url" in source else source


def options_of(part: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what else a visual part says, such as `max_pixels`, beside its URL or not."""
    fields = (
        {**url, **part} if isinstance(url := part.get(f"{kind_of(part)}_url"), Mapping) else part
    )
    others = fields.keys() - {"type", "source", "value", *_source_keys(part)}
    return {key: value for key, value in fields.items() if key in others and value is not None}


def with_source(part: Mapping[str, Any], source: Any) -> dict[str, Any]:
    """Returns `part` with another source, in the form that `transformers` reads."""
    return {"type": kind_of(part), kind_of(part): source} | options_of(part)


def _source_keys(part: Mapping[str, Any]) -> tuple[str, ...]:
    return kind_of(part), f"{kind_of(part)}_url", "url", "path"


def file_of(source: Any) -> Any:
    """Returns the bytes of a `data:` URL, or those or the path in a dict of `datasets`."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, str) and source.startswith("data:"):
        return base64.b64decode(source.partition(",")[2])
    if isinstance(source, str) and "://" in source:
        raise ValueError("URLs are not fetched. Give a file, or a data: URL")
    return source


def read_picture(source: Any) -> tuple["Picture", int]:
    """Returns the RGB picture in `source`, and a digest of its pixels. The source is a PIL image,
    bytes, a `data:` URL, a path, or an image dict of `datasets`."""
    import PIL.Image
    import PIL.ImageOps

    try:
        if not isinstance(source := file_of(source), PIL.Image.Image):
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
    if isinstance(source, list):
        return [*map(data_url, source)]
    if isinstance(source, str) and source.startswith("data:"):
        return source
    source = file_of(source)
    if not isinstance(source, str | Path | bytes):
        read_picture(source)[0].save(file := io.BytesIO(), "PNG")
        source = file.getvalue()
    content = source if isinstance(source, bytes) else Path(source).read_bytes()
    return f"data:{kind}/*;base64,{base64.b64encode(content).decode()}"
