"""A video's frames are those that decoding all of it gives, and a bad file is refused."""

import random
from pathlib import Path

import av
import numpy
import pytest

from areno.api import ArenoError
from areno_models_common import clips
from areno_models_common.clips import VideoFile
from helpers.videos import moving, write

X265 = {"x265-params": "log-level=none:keyint=12:open-gop=1:bframes=4"}
KINDS = {
    "h264.mp4": ("libx264", {"g": "12", "bf": "3"}),
    "open-gop.mp4": ("libx264", {"x264-params": "keyint=12:open-gop=1:bframes=3:b-adapt=0"}),
    "hevc.mov": ("libx265", X265),
    "hevc.mkv": ("libx265", X265),
    "vp9.webm": ("libvpx-vp9", {"g": "12", "deadline": "realtime"}),
    "vp8.webm": ("libvpx", {"g": "12"}),
    "h264.avi": ("libx264", {"g": "12", "bf": "3"}),
    "mpeg4.avi": ("mpeg4", {"g": "12", "bf": "2"}),
    "mjpeg.avi": ("mjpeg", {}),
    "h264.ts": ("libx264", {"g": "12"}),
    "h264.flv": ("libx264", {"g": "12"}),
    "moving.gif": ("gif", {}),
}


def all_frames(path):
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


def assert_reads_as_decoded_whole(path, fps=10):
    expected, clip, draw = all_frames(path), VideoFile(Path(path)), random.Random(0)
    assert (clip.length, clip.fps) == (len(expected), pytest.approx(fps))
    for count in (1, 1, 2, 3, 3, 5, 8, 20, len(expected)):
        indices = sorted(draw.sample(range(len(expected)), count))
        for index, frame in zip(indices, clip.frames(indices), strict=True):
            assert numpy.array_equal(frame, expected[index]), (indices, index)


@pytest.mark.parametrize("name", KINDS)
def test_any_frames_are_those_of_decoding_the_whole_file(tmp_path, name):
    codec, options = KINDS[name]
    assert_reads_as_decoded_whole(write(tmp_path / name, moving(70, 64, 64), 10, codec, **options))


def remuxed(source, target, change=lambda _: None, rotation=0):
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        if rotation:
            stream.set_display_rotation(rotation)
        for packet in (each for each in old.demux() if each.size):
            change(packet)
            packet.stream = stream
            new.mux(packet)
    return target


def test_the_frames_that_an_edit_list_cuts_off_do_not_count(tmp_path):
    def shift(packet):
        packet.pts, packet.dts = packet.pts - 5 * packet.duration, packet.dts - 5 * packet.duration

    cut = remuxed(write(tmp_path / "a.mp4", moving(40), g="12"), tmp_path / "cut.mp4", shift)
    assert len(all_frames(cut)) == 35
    assert_reads_as_decoded_whole(cut)


def test_a_variable_frame_rate_is_evened_out(tmp_path):
    """It has 10 frames a second for 2 seconds, and then 1, as a recording of a screen may."""

    def slow_down(packet):
        late = max(0, packet.pts - 20 * packet.duration)
        packet.pts = packet.dts = packet.pts + 9 * late

    uneven = remuxed(write(tmp_path / "a.mp4", moving(29), bf="0"), tmp_path / "b.mp4", slow_down)
    clip, stored = VideoFile(uneven), all_frames(uneven)
    for index, frame in enumerate(clip.frames(range(clip.length))):
        seconds = index / clip.fps + 1e-6
        assert numpy.array_equal(frame, stored[int(min(10 * seconds, 18 + seconds))])
    assert index / clip.fps == pytest.approx(10, abs=0.5)


def test_a_phones_video_is_turned_upright(tmp_path):
    stored = write(tmp_path / "a.mp4", moving(4))
    (frame,) = VideoFile(remuxed(stored, tmp_path / "b.mp4", rotation=-90)).frames([0])
    # Turned clockwise, the left column, from the bottom up, is the top row.
    assert numpy.array_equal(frame[0], all_frames(stored)[0][::-1, 0])


def test_only_the_packets_since_a_keyframe_are_decoded(tmp_path, monkeypatch):
    decoded, original = [], clips._Decoder._decoded
    monkeypatch.setattr(
        clips._Decoder, "_decoded", lambda *a: (decoded.append(f) or f for f in original(*a))
    )
    path = write(tmp_path / "a.mp4", moving(300), **{"x264-params": "keyint=10:scenecut=0"})
    assert len([*VideoFile(Path(path)).frames([4, 151, 299])]) == 3
    assert len(decoded) == 5 + 2 + 10


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.webm", "a.mkv", "a.avi"])
def test_a_file_that_is_cut_off_is_refused(tmp_path, name):
    options = {"movflags": "faststart"} if "fast" in name else {}
    codec = "libvpx" if "webm" in name else "libx264"
    data = Path(
        write(tmp_path / name, moving(60, 128, 128), 10, codec, options, g="5")
    ).read_bytes()
    with pytest.raises(ArenoError, match=r"cut off|damaged"):
        VideoFile(data[: len(data) // 2])


def test_a_playlist_cannot_make_the_decoder_open_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("secret.ts", moving(10))
    playlist = b"ffconcat version 1.0\nfile secret.ts\n"
    Path("list.mp4").write_bytes(playlist)
    assert len(all_frames("list.mp4")) == 10  # as FFmpeg would have it
    for file in (playlist, Path("list.mp4")):
        with pytest.raises(ArenoError, match="not MP4"):
            VideoFile(file)


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("MAX_PIXELS", 1000, "frames have over 1,000 pixels"),
        ("MAX_FILE_FRAMES", 20, "over 20 frames"),
        ("MAX_DECODED_PIXELS", 10_000, "over 10,000 pixels to decode"),
    ],
)
def test_a_video_over_a_limit_is_refused_before_it_is_decoded(
    tmp_path, monkeypatch, limit, value, words
):
    path = Path(write(tmp_path / "a.mp4", moving(30)))
    monkeypatch.setattr(clips, limit, value)
    monkeypatch.delattr(clips, "_Decoder")
    with pytest.raises(ArenoError, match=words):
        list(VideoFile(path).frames([0, 29]))


@pytest.mark.parametrize("name", ["h264.mp4", "vp8.webm", "mpeg4.avi", "moving.gif"])
def test_damaged_bytes_give_frames_or_an_error_of_ours(tmp_path, name):
    codec, options = KINDS[name]
    data = Path(write(tmp_path / name, moving(20), 10, codec, **options)).read_bytes()
    draw, outcomes = random.Random(0), set()
    for _ in range(150):
        damaged = bytearray(data)
        for _ in range(draw.choice([1, 5, 50])):
            damaged[draw.randrange(len(data))] = draw.randrange(256)
        try:
            clip = VideoFile(bytes(damaged))
            outcomes.add(
                all(f.shape[2] == 3 for f in clip.frames([clip.length - 1])) and clip.fps > 0
            )
        except ArenoError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
