"""Reads single frames of a video, from a file or from a list of images."""

import io
import os
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy

from areno.plugin import ArenoError
from areno_models_common.sources import MAX_PIXELS, read_picture

MAX_FILE_FRAMES = 1_000_000
MAX_DECODED_PIXELS = 20_000_000_000  # a small file can hold hours of work for a decoder
# FFmpeg also reads playlists, which would have it open any file or URL that they name.
_FORMATS = "mov,matroska,avi,gif,mpeg,mpegts,flv,asf,ogg"
_MOST_DRIFT_S = 0.25  # a frame that is further from its time at a constant rate is resampled
_OPTIONS = {"format_whitelist": _FORMATS, "max_pixels": str(MAX_PIXELS)}


class Clip(Protocol):
    length: int  # in frames
    fps: float

    def frames(self, indices: Sequence[int]) -> Iterator[numpy.ndarray]:
        """Yields the frames at the rising `indices`, upright, as RGB [height, width, 3]."""


class FrameList:
    def __init__(self, sources: Sequence[Any], fps: float) -> None:
        self._sources, self.length, self.fps = sources, len(sources), fps

    def frames(self, indices: Sequence[int]) -> Iterator[numpy.ndarray]:
        for index in indices:
            try:
                yield numpy.array(read_picture(self._sources[index])[0])
            except ArenoError as error:
                raise ArenoError(f"Frame {index + 1} of a video: {error}") from error


class _Keyframe(NamedTuple):
    frame: int  # its index in the order of showing
    packet: int  # and in the order of decoding


class VideoFile:
    """Opening a file lists its packets. Decoding then starts at the keyframe before each frame.

    Its frames count as evenly spaced. Where they are not, each is the one on screen at that time.
    """

    def __init__(self, file: bytes | Path) -> None:
        self._file = file
        if not (len(file) if isinstance(file, bytes) else file.stat().st_size):
            raise unreadable("its file is empty")
        with self._opened() as (container, stream):
            self._area = stream.width * stream.height
            if not 0 < self._area <= MAX_PIXELS:
                raise unreadable(f"its frames have over {MAX_PIXELS:,} pixels, or no known size")
            times, keyframes = _list_packets(container, stream)
            self.length = len(times)  # many files do not state it
            self._keyframes = [_Keyframe(bisect_left(times, t), at) for t, at in keyframes]
            self.fps = _frame_rate(stream, times)
            seconds = (numpy.array(times, float) - times[0]) * float(stream.time_base)
        steady = numpy.arange(self.length) / self.fps
        is_steady = abs(seconds - steady).max() <= _MOST_DRIFT_S
        self._on_screen = None if is_steady else seconds.searchsorted(steady + 1e-6, "right") - 1

    def frames(self, indices: Sequence[int]) -> Iterator[numpy.ndarray]:
        indices = indices if self._on_screen is None else self._on_screen[[*indices]].tolist()
        firsts = [keyframe.frame for keyframe in self._keyframes]
        starts = {i: self._keyframes[max(0, bisect_right(firsts, i) - 1)] for i in indices}
        lasts = {start: index for index, start in starts.items()}
        work = self._area * sum(last + 1 - start.frame for start, last in lasts.items())
        if work > MAX_DECODED_PIXELS:
            raise unreadable(
                f"its sampled frames take over {MAX_DECODED_PIXELS:,} pixels to decode. Sample "
                "fewer frames, or encode it smaller or with more keyframes"
            )
        with self._opened() as (container, stream):
            decoder = _Decoder(container, stream)
            for index, repeats in Counter(indices).items():
                frame = decoder.frame(index, starts[index])
                if frame is None or frame.is_corrupt or frame.width * frame.height > 4 * self._area:
                    raise unreadable(f"its frame {index} is damaged")
                pixels = numpy.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                yield from [pixels] * repeats

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        import av

        try:
            with (
                (
                    io.BytesIO(self._file)
                    if isinstance(self._file, bytes)
                    else self._file.open("rb")
                ) as file,
                av.open(file, "r", options=_OPTIONS, metadata_errors="ignore") as container,
            ):
                stream: Any = container.streams.best("video")
                if (
                    not (stream and stream.codec_context)
                    or stream.disposition.attached_pic in stream.disposition
                ):
                    raise unreadable("it has no video track that FFmpeg decodes")
                stream.thread_type, stream.thread_count = "AUTO", min(4, os.cpu_count() or 1)
                yield container, stream
        except av.FFmpegError as error:
            raise unreadable(
                f"it is damaged, or not MP4, WebM or another usual format ({error.strerror})"
            ) from error


class _Decoder:
    """Goes through a file's packets once, and decodes only those that a wanted frame needs."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._packets, self._codec = enumerate(container.demux(stream)), stream.codec_context
        self._next_packet = 0
        self._frames: Iterator[tuple[int, Any]] | None = None

    def frame(self, index: int, start: _Keyframe) -> Any:
        if self._frames is None or start.packet > self._next_packet:
            self._codec.flush_buffers()
            packets = islice(self._packets, start.packet - self._next_packet, None)
            self._frames = enumerate(self._decoded(packets), start.frame)
        return next((frame for place, frame in self._frames if place == index), None)

    def _decoded(self, packets: Iterator[tuple[int, Any]]) -> Iterator[Any]:
        for number, packet in packets:
            self._next_packet = number + 1
            yield from packet.decode()


def unreadable(cause: object) -> ArenoError:
    return ArenoError(f"A video cannot be read: {cause}.")


def _list_packets(container: Any, stream: Any) -> tuple[list[int], list[tuple[int, int]]]:
    """Returns the sorted times of the frames, and the time and packet number of each keyframe."""
    times: list[int] = []
    keyframes: list[tuple[int, int]] = []
    number, end = -1, 0.0
    for packet in container.demux():
        number += packet.stream is stream
        if not packet.size:
            continue
        time = packet.dts or 0 if packet.pts is None else packet.pts
        end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            if number >= MAX_FILE_FRAMES:
                raise unreadable(f"it has over {MAX_FILE_FRAMES:,} frames. Cut it")
            if packet.is_keyframe:
                keyframes.append((time, number))
            if keyframes and not packet.is_discard and time >= keyframes[0][0]:
                times.append(time)
    stated = (container.duration or 0) / 1e6
    if container.format.name == "avi":  # FFmpeg shortens its duration to suit the file's size
        stated = float(stream.frames * stream.time_base)
    if not times or end < stated - max(0.5, stated / 50):
        raise unreadable(f"it is cut off after {end:.1f} of its {stated:.1f} seconds")
    return sorted(times), keyframes


def _frame_rate(stream: Any, times: Sequence[int]) -> float:
    """Returns the stated rate, unless the times belie it, as in a browser's recordings."""
    stated, seconds = float(stream.average_rate or 0), (times[-1] - times[0]) * stream.time_base
    measured = float((len(times) - 1) / seconds) if seconds else stated or 1.0
    return stated if abs(stated - measured) < measured / 10 else measured
