"""Video for Qwen's families. Each pair of frames becomes an image, which the tower encodes alone.

`transformers`' video processors need torchvision, and hold every frame at its full size. So only
their settings are read here.
"""

import itertools
import json
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy
import torch
from torch import Tensor
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen2

from areno.plugin import Chat, SampledVideo, VideoReader, VideoSampling


class QwenVideoReader(VideoReader):
    defaults: ClassVar[dict[str, Any]] = {"fps": 2, "min_frames": 4, "max_frames": 768}

    def __init__(self, hf: Any, folder: Path) -> None:
        self.placeholder, self._hf, self._folder = hf.video_token_id, hf, folder
        tower = hf.vision_config
        self._patch, self._merge = tower.patch_size, tower.spatial_merge_size
        self._side, self._depth = self._patch * self._merge, tower.temporal_patch_size

    @cached_property
    def _processor(self) -> Any:
        """Returns the video processor's settings, on an image processor that only holds them."""

        def read(name: str) -> Any:
            path = self._folder / f"{name}_config.json"
            return json.loads(path.read_bytes()) if path.is_file() else {}

        found = read("processor").get("video_processor") or read("video_preprocessor")
        given = {k: v for k, v in (found or read("preprocessor")).items() if v is not None}
        return qwen2.Qwen2VLImageProcessorPil(**self.defaults | given)

    @cached_property
    def sampling(self) -> VideoSampling:
        own = self._processor
        return VideoSampling(own.fps, own.min_frames, own.max_frames, self._side**2, self._depth)

    @cached_property
    def _normalisation(self) -> dict[str, Tensor]:
        """Returns the mean and the deviation of each value of a patch, from 0 to 255."""
        own, repeats = self._processor, self._depth * self._patch**2
        return {
            name: (torch.tensor(values) * (1 / own.rescale_factor)).repeat_interleave(repeats)
            for name, values in (("mean", own.image_mean), ("std", own.image_std))
        }

    def _patched(self, frames: Tensor, time: int = 0, is_continued: bool = False) -> list[int]:
        """Returns the tokens of the frames [depth, 3, height, width]. A lone frame is repeated."""
        frames = frames[torch.arange(self._depth).clamp(max=len(frames) - 1)]
        rows, columns = (side // self._side for side in frames.shape[2:])
        within = self._merge, self._patch
        patches = frames.reshape(self._depth, 3, rows, *within, columns, *within)
        patches = patches.permute(2, 5, 3, 6, 1, 0, 4, 7).flatten(0, 3).flatten(1).contiguous()
        shape = torch.tensor([[1, rows * self._merge, columns * self._merge]])
        inputs = {"pixel_values": patches, "image_grid_thw": shape} | self._normalisation
        grid = list(itertools.product([time], range(rows), range(columns)))
        return self.marked(inputs, grid, is_continued)


class Qwen3VideoReader(QwenVideoReader):
    """Qwen3-VL and Qwen3.5 read the time of each pair of frames as text before it."""

    defaults = QwenVideoReader.defaults | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}

    def choose_frames(self, length: int, count: int) -> list[int]:
        return numpy.linspace(0, length - 1, count).round().astype(int).tolist()

    def pixel_range(self, frames: int) -> tuple[float, float]:
        size, padded = self._processor.size, self._padded(frames)
        return size.shortest_edge / padded, size.longest_edge / padded

    def frame_size(
        self, height: int, width: int, frames: int, areas: tuple[float, float]
    ) -> tuple[int, int]:
        padded, scale = self._padded(frames), max(1, self._side / height, self._side / width)
        # The limits are on the whole video. As fractions, each frame's share is not rounded.
        shares: list[Any] = [Fraction(round(area * padded), padded) for area in areas]
        return qwen2.smart_resize(int(height * scale), int(width * scale), self._side, *shares)

    def prepare(self, video: SampledVideo, chat: Chat) -> list[int]:
        tokens: list[int] = []
        for number, frames in enumerate(video.frames.split(self._depth)):
            times = video.seconds[number * self._depth :][: self._depth]
            tokens += chat.encode(f"<{(times[0] + times[-1]) / 2:.1f} seconds>")
            tokens += [self._hf.vision_start_token_id, *self._patched(frames)]
            tokens += [self._hf.vision_end_token_id]
        return tokens

    def spliced(
        self, before: list[int], video: list[int], after: list[int], chat: Chat
    ) -> list[int]:
        """The frames have markers of their own, so the template's go. The first time is then
        tokenised together with the text before it."""
        start, end = self._hf.vision_start_token_id, self._hf.vision_end_token_id
        if before[-1:] == [start] and after[:1] == [end]:
            before, after = before[:-1], after[1:]
        added = chat.tokenizer.added_tokens_decoder
        text = [*itertools.takewhile(lambda t: t >= 0 and t not in added, reversed(before))][::-1]
        if text and chat.encode(chat.decode(text)) == text:  # or else it quotes a marker
            first = video.index(start)
            joined = chat.encode(chat.decode(text + video[:first]))
            return before[: -len(text)] + joined + video[first:] + after
        return before + video + after

    def _padded(self, frames: int) -> int:
        return frames + -frames % self._depth


class Qwen2_5VideoReader(QwenVideoReader):
    """Qwen2.5-VL reads the time from M-RoPE. Its limits on size are those of a single frame."""

    def choose_frames(self, length: int, count: int) -> list[int]:
        count = count - count % self._depth or count
        return torch.arange(0, length, length / count).int()[:count].tolist()

    def pixel_range(self, frames: int) -> tuple[float, float]:
        return self._processor.size.shortest_edge, self._processor.size.longest_edge

    def frame_size(
        self, height: int, width: int, frames: int, areas: tuple[float, float]
    ) -> tuple[int, int]:
        return qwen2.smart_resize(height, width, self._side, *map(round, areas))

    def prepare(self, video: SampledVideo, chat: Chat) -> list[int]:
        groups = video.frames.split(self._depth)
        # The times are cut to integers, so they are worked out in fp32, as `transformers` does.
        step = self._hf.vision_config.tokens_per_second * torch.tensor(self._depth / video.fps)
        times = (torch.arange(len(groups)) * step).long().tolist()
        return [
            token
            for frames, time in zip(groups, times, strict=True)
            for token in self._patched(frames, time, is_continued=frames is not groups[-1])
        ]
