"""Turns a chat's videos into tokens: which frames are shown, and how large."""

import hashlib
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy
import torch
import torch.nn.functional as F
from cachetools import LRUCache
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from areno.internal import Coordinates, Image, Marked, TooLong
from areno.plugin import ArenoError, Chat
from areno_models_common.clips import Clip, FrameList, VideoFile, unreadable
from areno_models_common.sources import file_of

MAX_FRAMES = 2048
MAX_VIDEO_PIXELS = 100_000_000  # in all the frames that a model is shown
# Together these leave room for a question in a prompt of 1,024 tokens.
_DEFAULT_FRAMES, _TOKENS_PER_FRAME = 16, 40
_LIST_FPS = 2.0
_KEPT_TOKENS = 1 << 16
_CACHE_LOCK = threading.Lock()

Count = Annotated[int, Field(ge=1, le=1 << 40)] | None
Rate = Annotated[float, Field(ge=1e-3, le=1e3)] | None


class VideoOptions(BaseModel):
    """The fields of a video part. They have the names and meanings of qwen-vl-utils."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)
    fps: Rate = Field(None, validation_alias=AliasChoices("fps", "sample_fps"))
    nframes: Count = Field(None, validation_alias=AliasChoices("nframes", "num_frames"))
    max_frames: Count = None
    min_pixels: Count = None  # of a frame
    max_pixels: Count = None
    total_pixels: Count = None  # frames that share their tokens count once
    video_start: float = Field(0.0, ge=0)  # in seconds
    video_end: float | None = Field(None, gt=0)


class VideoSampling(NamedTuple):
    """What a model's own processor does with a video."""

    fps: float
    min_frames: int
    max_frames: int
    token_area: int  # the pixels of a frame that one token stands for
    token_frames: int  # the frames that share a token


class SampledVideo(NamedTuple):
    frames: Tensor  # uint8 [frames, 3, height, width]
    seconds: list[float]  # of each frame
    fps: float  # of the sampled frames


class VideoReader(ABC):
    placeholder: int  # the token that a template writes for a video

    @property
    @abstractmethod
    def sampling(self) -> VideoSampling: ...

    @abstractmethod
    def choose_frames(self, length: int, count: int) -> list[int]:
        """Returns the indices of about `count` of a video's `length` frames, in order."""

    @abstractmethod
    def pixel_range(self, frames: int) -> tuple[float, float]:
        """Returns the least and the most area that the model's processor gives each frame."""

    @abstractmethod
    def frame_size(
        self, height: int, width: int, frames: int, areas: tuple[float, float]
    ) -> tuple[int, int]:
        """Returns the height and width to which frames are scaled, with an area in `areas`."""

    @abstractmethod
    def prepare(self, video: SampledVideo, chat: Chat) -> list[int]:
        """Returns the tokens of `video`. Those that stand for its pixels come from `marked`."""

    def marked(
        self, inputs: Mapping[str, Tensor], grid: Sequence[Coordinates], is_continued: bool = False
    ) -> list[int]:
        """Returns a token for each place in `grid`, for the frames that the tower encodes from
        `inputs`. If `is_continued`, the next frames' grid starts from the same position."""
        digest = hashlib.blake2b(repr((grid[-1], is_continued)).encode(), digest_size=7)
        for tensor in inputs.values():
            digest.update(tensor.contiguous().numpy().data)
        image = Image(int.from_bytes(digest.digest()), inputs, len(grid), grid, is_continued, True)
        return [Marked(self.placeholder, image, offset, None) for offset in range(len(grid))]

    def spliced(
        self, before: list[int], video: list[int], after: list[int], chat: Chat
    ) -> list[int]:
        """Joins a video's tokens to those around its placeholder."""
        return before + video + after

    def expand_first(
        self, chat: Chat, tokens: list[int], source: Any, fields: Mapping[str, Any]
    ) -> list[int]:
        """Puts the video in `source` at the first placeholder. `fields` are those of its part."""
        options = _read_options(fields, chat)
        try:
            video = self._tokens_of(source, options, chat)
        except ArenoError:
            raise
        except (OSError, ValueError, TypeError) as error:
            raise unreadable(error) from error
        place = tokens.index(self.placeholder)
        return self.spliced(tokens[:place], video, tokens[place + 1 :], chat)

    @cached_property
    def _recent(self) -> LRUCache[Hashable, list[int]]:
        """Recent files are cached, because a chat is rendered again for each of its turns."""
        return LRUCache(_KEPT_TOKENS, getsizeof=lambda tokens: min(len(tokens), _KEPT_TOKENS))

    def _tokens_of(self, source: Any, options: VideoOptions, chat: Chat) -> list[int]:
        if isinstance(source, list | tuple | numpy.ndarray) and len(source):
            clip = FrameList([*source], options.fps or _LIST_FPS)
            return self.prepare(self._sampled(clip, options, chat), chat)
        if not isinstance(file := file_of(source), bytes | str | Path) or file == "":
            raise unreadable("its part has no file, and no list of frames")
        file = file if isinstance(file, bytes) else Path(file)
        key = _identity(file), repr(options), chat.max_video_frames, chat.max_video_tokens
        with _CACHE_LOCK:
            tokens = self._recent.get(key)
        tokens = tokens or self.prepare(self._sampled(VideoFile(file), options, chat), chat)
        with _CACHE_LOCK:
            self._recent[key] = tokens
        return tokens

    def _sampled(self, clip: Clip, options: VideoOptions, chat: Chat) -> SampledVideo:
        span = _span(clip, options)
        count = self._frame_count(clip, len(span), options, chat)
        is_whole = isinstance(clip, FrameList) and count == len(span)
        chosen = range(count) if is_whole else self.choose_frames(len(span), count)
        indices = [span[index] for index in chosen]
        frames = torch.stack([*self._scaled(clip, indices, options, chat)])
        seconds = [index / clip.fps for index in indices]
        return SampledVideo(frames, seconds, len(indices) / len(span) * clip.fps)

    def _frame_count(self, clip: Clip, length: int, options: VideoOptions, chat: Chat) -> int:
        own = self.sampling
        by_rate = max(int(length / clip.fps * (options.fps or own.fps)), own.min_frames)
        natural = length if isinstance(clip, FrameList) else by_rate
        wanted = min(options.nframes or min(natural, options.max_frames or own.max_frames), length)
        if wanted > (most := _most_frames(options, chat)) and (options.fps or options.nframes):
            chat.note(
                f"Sampled {most} frames of a video that asks for more: see --max-video-frames"
            )
        return min(wanted, most)

    def _areas(self, frames: int, options: VideoOptions, cap: int | None) -> tuple[float, float]:
        """Returns the range of a frame's area. A part cannot exceed the user's `cap` on tokens."""
        (least, most), own = self.pixel_range(frames), self.sampling
        shares = math.ceil(frames / own.token_frames)
        least = options.min_pixels or least
        if given := [*filter(None, (options.max_pixels, (options.total_pixels or 0) / shares))]:
            most = min(given)
        elif cap is None:
            tokens = _TOKENS_PER_FRAME * max(frames, _DEFAULT_FRAMES)
            most = max(min(most, tokens * own.token_area / shares), options.min_pixels or 0)
        most = min(most, (cap or math.inf) * own.token_area / shares, MAX_VIDEO_PIXELS / frames)
        return min(least, most), most

    def _scaled(
        self, clip: Clip, indices: Sequence[int], options: VideoOptions, chat: Chat
    ) -> Iterator[Tensor]:
        """Scales each frame as it is decoded, so that only one is ever held at full size."""
        size, own = None, self.sampling
        for frame in clip.frames(indices):
            if size is None:
                areas = self._areas(len(indices), options, chat.max_video_tokens)
                size = self.frame_size(frame.shape[0], frame.shape[1], len(indices), areas)
                tokens = math.prod(size) * len(indices) // (own.token_area * own.token_frames)
                if chat.token_limit and tokens > 2 * chat.token_limit:
                    raise TooLong(
                        f"a video has {tokens} tokens, and the chat may have {chat.token_limit}. "
                        "--max-video-tokens shrinks it."
                    )
            pixels = torch.from_numpy(frame.copy()).permute(2, 0, 1)[None]
            yield F.interpolate(pixels, size, mode="bicubic", antialias=True)[0]


def _read_options(fields: Mapping[str, Any], chat: Chat) -> VideoOptions:
    try:
        options = VideoOptions.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise ArenoError(
            f"a video's '{first['loc'][0]}' is {first['input']!r:.40}. {first['msg']}."
        ) from error
    for name in options.model_extra or ():
        chat.note(f"Not used: the field {name!r:.40} of a video")
    return options


def _most_frames(options: VideoOptions, chat: Chat) -> int:
    """Returns the flag's limit, where 0 is none. The default holds if nothing gives a count."""
    frames, tokens = chat.max_video_frames, chat.max_video_tokens
    if frames is None and tokens != 0 and not (options.nframes or options.max_frames):
        frames = max(_DEFAULT_FRAMES, (tokens or 0) // _TOKENS_PER_FRAME)
    return min(frames or MAX_FRAMES, MAX_FRAMES)


def _span(clip: Clip, options: VideoOptions) -> range:
    """Returns the frames between the part's start and end."""
    seconds = clip.length / clip.fps
    start, end = min(options.video_start, seconds), min(options.video_end or seconds, seconds)
    span = range(math.ceil(start * clip.fps), min(int(end * clip.fps) + 1, clip.length))
    if not span:
        raise unreadable(
            f"it lasts {seconds:.1f} s, and has no frame from video_start to video_end"
        )
    return span


def _identity(file: bytes | Path) -> Hashable:
    if isinstance(file, bytes):
        return hashlib.blake2b(file).digest()
    status = file.stat()
    return file.resolve(), status.st_size, status.st_mtime_ns
