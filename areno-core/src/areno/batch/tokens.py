"""A `Marked` token carries more than its id: its place in an image, or the experts it went to.

A marked token is an `int` that equals only a token with the same content. So code that merges or
caches equal prefixes handles such tokens correctly without knowing about them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import compress, count
from operator import ne
from typing import Annotated, Any, Self

from pydantic import WrapValidator

Coordinates = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Image:
    """A picture, or those frames of a video that a vision tower encodes together."""

    digest: int  # a hash of the pixels
    inputs: Mapping[str, Any]  # the inputs of the model's vision tower
    size: int  # in tokens
    # `grid` gives each token's coordinates relative to the first. None means sequential, as text.
    grid: Sequence[Coordinates] | None = None
    is_continued: bool = False  # the next image's `grid` is relative to the same position
    is_video: bool = False


class Marked(int):
    id: int
    image: Image | None
    offset: int  # within the image
    route: bytes | None  # int16 [routed layers, experts a token]

    def __new__(cls, id: int, image: Image | None, offset: int, route: bytes | None) -> Self:
        chosen = int.from_bytes(blake2b(route, digest_size=7).digest()) if route else 0
        # The value is negative, so that it never equals a plain token id.
        token = super().__new__(
            cls, -1 - abs(hash((id, image.digest if image else 0, offset, chosen)))
        )
        token.id, token.image, token.offset, token.route = id, image, offset, route
        return token

    def __reduce__(self) -> tuple[Any, ...]:
        return Marked, (self.id, self.image, self.offset, self.route)


def ids_of(tokens: Sequence[int]) -> list[int]:
    return [token.id if isinstance(token, Marked) else token for token in tokens]


def with_route(token: int, route: bytes) -> Marked:
    if isinstance(token, Marked):
        return Marked(token.id, token.image, token.offset, route)
    return Marked(token, None, 0, route)


def without_route(token: int) -> int:
    if not (isinstance(token, Marked) and token.route):
        return token
    return Marked(token.id, token.image, token.offset, None) if token.image else token.id


def image_left(token: int) -> int:
    """Returns how many tokens of the same image follow `token`."""
    return token.image.size - 1 - token.offset if isinstance(token, Marked) and token.image else 0


def about_images(tokens: Sequence[int]) -> str:
    """Returns a sentence for the error that `tokens` are too many, or "" if they show no image."""
    counts = Counter(t.image.is_video for t in tokens if isinstance(t, Marked) and t.image)
    advice = {False: "Images take {} of its tokens; --max-image-pixels shrinks them."}
    advice[True] = "Video takes {} of its tokens; --max-video-tokens shrinks it."
    return "".join(f" {advice[is_video].format(count)}" for is_video, count in counts.items())


def coordinates_of(tokens: Sequence[int]) -> list[Coordinates] | None:
    """Returns the M-RoPE coordinates of a whole sequence, or None if they equal its positions."""
    if not any(isinstance(token, Marked) and token.image and token.image.grid for token in tokens):
        return None
    found: list[Coordinates] = []
    position = 0
    for token in tokens:
        if isinstance(token, Marked) and token.image and (grid := token.image.grid):
            time, row, column = grid[token.offset]
            found.append((position + time, position + row, position + column))
            if not (image_left(token) or token.image.is_continued):
                position += 1 + max(map(max, grid))
        else:
            found.append((position, position, position))
            position += 1
    return found


def _keep_marks(tokens: Any, validate: Any) -> Any:
    plain = validate(tokens)
    is_marked = min(plain, default=0) < 0
    return (
        [t if isinstance(t, Marked) else p for t, p in zip(tokens, plain, strict=True)]
        if is_marked
        else plain
    )


Tokens = Annotated[list[int], WrapValidator(_keep_marks)]


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Returns the length of the longest common prefix of `a` and `b`."""
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))
