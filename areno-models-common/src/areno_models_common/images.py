"""Turns a chat's images into tokens: their size, their preprocessing and their place."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from areno.internal import (
    Coordinates,
    Image,
    Marked,
    kind_of,
    options_of,
    visual_parts,
)
from areno.plugin import ArenoError, Chat
from areno_models_common.sources import MAX_PIXELS, read_picture
from areno_models_common.videos import VideoReader
from areno_models_common.visual_rows import VisualRows

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

_KEPT_IMAGES = 16


@dataclass(frozen=True)
class Prepared:
    tokens: list[int]  # the expansion of the placeholder: its repeats, and any marker tokens
    inputs: Any  # the inputs of the vision tower
    grid: Sequence[Coordinates] | None = None
    repeated: int | None = None  # the token that takes the embeddings, if not the placeholder


class PixelLimits(NamedTuple):
    """The range that an image's area is scaled into. 0 leaves that end to the model."""

    min_pixels: int = 0
    max_pixels: int = 0


class ImageReader(ABC):
    placeholder: int  # the token that a template writes for an image
    videos: VideoReader | None = None

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("image", "video") if self.videos else ("image",)

    @property
    def rows(self) -> VisualRows:
        return VisualRows(self.kinds)

    @property
    def placeholders(self) -> list[int]:
        return [self.placeholder, *([self.videos.placeholder] if self.videos else [])]

    @abstractmethod
    def prepare(self, picture: "Picture", number: int, tokenizer: Any) -> Prepared:
        """Preprocesses `picture` for the model. `number` counts the chat's images from 0."""

    def prepare_within(
        self, picture: "Picture", number: int, tokenizer: Any, limits: PixelLimits
    ) -> Prepared:
        """Scales `picture` first. Override this if the model's own processor takes such limits."""
        area = picture.width * picture.height
        scale = math.sqrt(min(max(area, limits.min_pixels), limits.max_pixels or math.inf) / area)
        width, height = (max(1, int(side * scale)) for side in picture.size)
        return self.prepare(picture.resize((width, height)), number, tokenizer)

    def expand(
        self,
        chat: Chat,
        tokens: list[int],
        sources: Sequence[Any],
        first: int,
        messages: Sequence[Mapping[str, Any]],
    ) -> list[int]:
        """Does the work of `Chat.with_images`."""
        parts = visual_parts(messages)[first:] or [{"type": "image"}] * len(sources)
        shown: dict[str, list[tuple[Any, dict[str, Any]]]] = {}
        for source, part in zip(sources, parts, strict=True):
            shown.setdefault(kind_of(part), []).append((source, options_of(part)))
        if "video" in shown and not self.videos:
            raise ArenoError("This model takes images, but no video. Give its frames as images.")
        for kind, placeholder in zip(self.kinds, self.placeholders, strict=True):
            if kind in shown and (places := tokens.count(placeholder)) != len(shown[kind]):
                raise ArenoError(
                    f"The chat has {len(shown[kind])} {kind}s, and its text has places for "
                    f"{places}. Do not write {chat.tokenizer.decode([placeholder])} in its text."
                )
        if "image" in shown:
            tokens = self._with_images(chat, tokens, shown["image"], first)
        for source, options in shown.get("video", ()):
            assert self.videos
            tokens = self.videos.expand_first(chat, tokens, source, options)
            chat.refuse_long(tokens, times=2)
        return tokens

    def _with_images(
        self, chat: Chat, tokens: list[int], shown: list[tuple[Any, dict[str, Any]]], first: int
    ) -> list[int]:
        images = (
            self._tokens_of(source, number, chat.tokenizer, _limits_for(options, chat))
            for number, (source, options) in enumerate(shown, first)
        )
        expanded: list[int] = []
        for is_image, run in groupby(tokens, lambda token: token == self.placeholder):
            for piece in (next(images) for _ in run) if is_image else [[*run]]:
                expanded = _joined(chat, expanded, piece)
                chat.refuse_long(expanded, times=2)  # only if it is far over the limit
        return expanded

    @cached_property
    def _recent(self) -> dict[tuple[int, int], list[int]]:
        """Recent images are cached, because a chat is rendered again for each of its turns."""
        return {}

    def _tokens_of(
        self, source: Any, number: int, tokenizer: Any, limits: PixelLimits | None
    ) -> list[int]:
        picture, digest = read_picture(source)
        if limits and any(limits):  # every cache must tell two sizes of a picture apart
            digest = hash((digest, *limits))
        if (tokens := self._recent.get((digest, number))) is not None:
            return tokens
        try:
            given = picture, number, tokenizer
            prepared = self.prepare_within(*given, limits) if limits else self.prepare(*given)
        except (ValueError, OSError) as error:
            raise ArenoError(f"An image cannot be prepared: {error}") from error
        mark = self.placeholder if prepared.repeated is None else prepared.repeated
        size = prepared.tokens.count(mark)
        image, offsets = Image(digest, prepared.inputs, size, prepared.grid), iter(range(size))
        tokens = [
            Marked(t, image, next(offsets), None) if t == mark else t for t in prepared.tokens
        ]
        for old in list(self._recent)[:-_KEPT_IMAGES]:
            self._recent.pop(old, None)
        self._recent[digest, number] = tokens
        return tokens


def _limits_for(options: Mapping[str, Any], chat: Chat) -> PixelLimits | None:
    """Returns None if the user has turned limits off. A part cannot exceed the user's limit."""
    given = {key: options[key] for key in PixelLimits._fields if key in options}
    for key, value in given.items():
        if not (isinstance(value, int | float) and 1 <= value < math.inf):
            raise ArenoError(f"an image's '{key}' is {value!r:.40}. Give a number of pixels.")
    own = PixelLimits(**{key: min(int(value), MAX_PIXELS) for key, value in given.items()})
    cap = chat.max_image_pixels
    if cap != 0:
        return own._replace(max_pixels=min(filter(None, (own.max_pixels, cap)), default=0))
    if any(own):
        chat.note("Not used: an image's min_pixels and max_pixels, under --max-image-pixels 0")
    return None


def _joined(chat: Chat, left: list[int], right: list[int]) -> list[int]:
    """Joins two runs of tokens. As in a processor, spacing that meets is encoded together."""

    def spacing(tokens: Iterable[int]) -> list[int]:
        return [*takewhile(lambda token: token >= 0 and chat.decode([token]).isspace(), tokens)]

    if (before := spacing(reversed(left))[::-1]) and (after := spacing(right)):
        merged = chat.encode(text := chat.decode(before + after))
        if chat.decode(merged) == text:
            return left[: -len(before)] + merged + right[len(after) :]
    return left + right
