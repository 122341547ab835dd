"""Images and videos in messages, which together are the visual parts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

_KINDS = {form.format(k): k for k in ("image", "video") for form in ("{}", "{}_url", "input_{}")}


class ImageExpander(Protocol):
    """What core needs of a family's `ImageReader`, which areno-models-common defines."""

    @property
    def kinds(self) -> tuple[str, ...]: ...

    @property
    def placeholders(self) -> list[int]: ...

    @property
    def rows(self) -> Any:
        """Returns its `VisualRows`."""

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
    given = (part.get(key) for key in _source_keys(part))
    source = next((each for each in given if hasattr(each, "ndim") or each), None)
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
