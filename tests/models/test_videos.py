"""Qwen's families see a video as `transformers` does, within limits, and learn from its order."""

from pathlib import Path

import av
import datasets
import numpy
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import areno
from areno.api import ArenoError, SamplingParams, TrainSequence, grpo_loss_fn
from areno.batch.forest import merge
from areno.batch.tokens import ids_of
from areno.checkpoint.build import load_model
from areno.checkpoint.chat import chat_of
from areno.checkpoint.source import Source
from areno_models_common.clips import VideoFile
from areno_models_common.vision import Vision
from helpers import videos
from helpers.commands import lines, succeeds, write_rows
from helpers.marks import slow
from helpers.pictures import noise, png
from helpers.videos import moving, watching, write

SIZE = {"size": {"shortest_edge": 256, "longest_edge": 12_000}}
WATCHING = {"qwen2.5-vl": {}, "qwen3-vl": SIZE, "qwen3-vl-moe": SIZE, "qwen3.5": SIZE}


@pytest.fixture(scope="module")
def folders(family, tmp_path_factory):
    root = tmp_path_factory.mktemp("watching")
    return {n: videos.checkpoint(family(n, True), root / n, **s) for n, s in WATCHING.items()}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """It has an image and two videos. Both are scaled, and have an odd count of frames."""
    folder = tmp_path_factory.mktemp("clips")
    first = write(folder / "a.mp4", moving(107, 100, 60), fps=30)
    second = write(folder / "b.mp4", moving(33, 36, 52, seed=1), fps=7)
    parts = [
        {"type": "text", "text": "Look:"},
        {"type": "video", "video": first},
        {"type": "image", "image": noise(0)},
        {"type": "video", "video": second},
        {"type": "text", "text": "what?"},
    ]
    return [{"role": "user", "content": parts}]


@pytest.fixture(scope="module")
def references(folders, chat):
    sampled = {"qwen2.5-vl": {"do_sample_frames": True, "fps": 2}}
    jobs = ({"folder": f, "chat": chat, **sampled.get(name, {})} for name, f in folders.items())
    return dict(zip(folders, videos.with_torchvision(*jobs), strict=True))


@pytest.mark.parametrize("name", WATCHING)
def test_a_video_gives_the_tokens_and_logits_of_transformers(folders, chat, references, name):
    ids, logits = references[name]
    own = chat_of(Source(folders[name]))
    own.max_video_tokens = own.max_video_frames = 0
    tokens = own.encode_prompt(chat)
    assert ids_of(tokens) == ids
    with torch.no_grad():
        model = load_model(Source(folders[name]))
        assert_close(model.logits(model(merge([tokens])[0])), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", WATCHING)
def test_training_agrees_with_sampling_and_frames_are_encoded_once(
    folders, chat, monkeypatch, name
):
    encoded, encode = [], Vision._encoded
    monkeypatch.setattr(
        Vision, "_encoded", lambda v, i, x: encoded.append(i.digest) or encode(v, i, x)
    )
    monkeypatch.setattr("areno.trainer.memory_plan._CPU_PASS", 20)
    with areno.Trainer(1, folders[name]) as trainer:
        params = SamplingParams(max_new_tokens=4, ignore_eos=True, seed=3)
        (result,) = trainer.rollout_batch([chat], 4, params)
        rows = [TrainSequence.from_rollout(result.prompt_tokens, s, 1) for s in result.sequences]
        assert trainer.train(rows, grpo_loss_fn)["logprob_gap_max"] == 0
    assert sorted(encoded) == sorted({t.image.digest for t in result.prompt_tokens if t < 0})


@pytest.fixture(scope="module")
def published(family, tmp_path_factory):
    """Its limits are Qwen3-VL's published ones, in tokens: a token here is 8 by 8 pixels."""
    size = {"shortest_edge": 256, "longest_edge": 25_165_824 // 16}
    root = tmp_path_factory.mktemp("published")
    folder = videos.checkpoint(family("qwen3-vl", True), root / "model", size=size)
    return folder, write(root / "minute.mp4", moving(300, 160, 96), fps=5, preset="ultrafast")


def shown(folder, chat, **flags):
    """Returns the time of each pair of frames, and the tokens that they all take."""
    own = chat_of(Source(folder))
    vars(own).update(flags)
    tokens = own.encode_prompt(chat)
    times = [float(each.rpartition("<")[2]) for each in own.decode(tokens).split(" seconds>")[:-1]]
    return times, sum(token < 0 for token in tokens)


@pytest.mark.parametrize(
    ("flags", "fields", "pairs", "most"),
    [
        ({}, {}, 8, 640),
        ({"max_video_tokens": 240}, {}, 8, 240),
        ({"max_video_tokens": 2000}, {}, 25, 2000),
        ({"max_video_frames": 40}, {}, 20, 1600),
        ({"max_video_frames": 40, "max_video_tokens": 800}, {}, 20, 800),
        ({"max_video_tokens": 0}, {}, 60, 12_288),
        ({}, {"fps": 0.2}, 6, 640),
        ({"max_video_frames": 100}, {"fps": 0.5}, 15, 1200),
        ({}, {"nframes": 6}, 3, 640),
        ({}, {"max_frames": 24, "max_pixels": 64 * 60}, 12, 720),
        ({}, {"total_pixels": 64 * 320}, 8, 320),
        ({"max_video_frames": 4, "max_video_tokens": 100}, {"fps": 5, "max_pixels": 10**9}, 2, 100),
    ],
)
@pytest.mark.filterwarnings("ignore:Sampled")
def test_frames_and_tokens_keep_to_the_flags_and_the_part(published, flags, fields, pairs, most):
    folder, video = published
    times, tokens = shown(folder, watching(video, **fields), **flags)
    assert len(times) == pairs and 0.75 * most < tokens <= most
    assert times[0] + times[-1] == pytest.approx(59.8, abs=0.3)  # they span all of it


def test_a_part_may_show_a_stretch_of_its_video(published):
    folder, video = published
    times, _ = shown(folder, watching(video, video_start=10, video_end=13))
    assert times == [10.3, 11.5, 12.7]
    with pytest.raises(ArenoError, match=r"lasts 60.0 s, and has no frame"):
        shown(folder, watching(video, video_start=61))


def test_every_form_of_a_video_gives_the_same_tokens(folders, tmp_path):
    path, chat = write(tmp_path / "a.mp4", moving(30)), chat_of(Source(folders["qwen3.5"]))
    url, expected = videos.data_url(path), chat.encode_prompt(watching(path, nframes=4))
    source = {"type": "base64", "media_type": "video/mp4", "data": url.partition(",")[2]}
    for part in (
        {"type": "video", "path": Path(path), "num_frames": 4},
        {"type": "video", "video": Path(path).as_uri(), "nframes": 4},
        {"type": "video", "video": {"bytes": Path(path).read_bytes(), "path": None}, "nframes": 4},
        {"type": "video_url", "video_url": {"url": url, "nframes": 4}},
        {"type": "input_video", "video_url": url, "nframes": 4},
        {"type": "video", "source": source, "nframes": 4},
    ):
        assert chat.encode_prompt([{"role": "user", "content": [part, "what?"]}]) == expected
    write(path, moving(30, seed=1))
    assert chat.encode_prompt(watching(path, nframes=4)) != expected


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3.5"])
@pytest.mark.parametrize("count", [1, 4])
def test_a_list_of_images_is_a_video_of_them(folders, tmp_path, name, count):
    path = write(tmp_path / "a.mp4", moving(count), fps=2)
    with av.open(path) as file:
        frames = [frame.to_image() for frame in file.decode(video=0)]
    encode = chat_of(Source(folders[name])).encode_prompt
    assert encode(watching(frames)) == encode(watching(path))
    assert encode(watching(frames)) == encode(watching(numpy.stack(frames)))
    assert encode(watching(frames)) != encode(watching([*frames, frames[0].rotate(180)]))


def test_what_a_part_gives_is_used_or_named(published):
    folder, video = published
    with pytest.warns(UserWarning, match="Not used: the field 'resized_height' of a video"):
        shown(folder, watching(video, resized_height=280))
    with pytest.warns(UserWarning, match="Sampled 16 frames of a video that asks for more"):
        assert len(shown(folder, watching(video, fps=1))[0]) == 8
    for fields in ({"fps": 0}, {"nframes": "many"}, {"video_end": float("nan")}):
        with pytest.raises(ArenoError, match=f"a video's '{next(iter(fields))}' is"):
            shown(folder, watching(video, **fields))


def test_a_model_for_images_alone_refuses_a_video(with_template, published):
    with pytest.raises(ArenoError, match="takes images, but no video"):
        chat_of(Source(with_template("gemma4-e2b"))).encode_prompt(watching(published[1]))


def test_a_broken_video_is_a_faulty_row_and_a_long_one_is_skipped(project, folders):
    good = Path(write("good.mp4", moving(8)))
    Path("cut.mp4").write_bytes(good.read_bytes()[:500])
    rows = [{"prompt": f"Why {n}?", "video": "good.mp4", "response": "So."} for n in range(30)]
    rows[3]["video"], rows[7]["video"] = "cut.mp4", "absent.mp4"
    rows[9]["video"] = write("long.mp4", moving(100), fps=1)
    write_rows("rows.jsonl", rows)
    flags = "--algo sft --dataset-path rows.jsonl --save-path out --max-context-len 150"
    result = succeeds(f"train --ckpt {folders['qwen3.5']} {flags} --max-steps 1")
    for words in ("line 4", "it is damaged", "line 8", "absent.mp4", "--max-video-tokens"):
        assert words in result


def test_each_layout_of_a_row_shows_its_video_in_its_place(folders, tmp_path):
    chat, path = chat_of(Source(folders["qwen3.5"])), write(tmp_path / "a b.mp4", moving(30))
    pictures = [noise(0), noise(1)]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.png")
    whole, listed = (chat.encode_prompt(watching(source)) for source in (path, pictures))
    for row, expected in [
        ({"prompt": "what?", "video": "a b.mp4"}, whole),
        ({"prompt": "<video>what?", "videos": '["a b.mp4"]'}, whole),
        ({"prompt": "<image>what?", "video": "a b.mp4"}, whole),
        ({"prompt": "what?", "video": {"bytes": None, "path": "a b.mp4"}}, whole),
        ({"prompt": "what?", "video": ["0.png", "1.png"]}, listed),
        ({"prompt": "what?", "videos": [["0.png", "1.png"]]}, listed),
        ({"prompt": "what?", "video": [{"bytes": png(each)} for each in pictures]}, listed),
        (
            {"prompt": "what?", "videos": [{"path": "a b.mp4", "video_end": 1}]},
            chat.encode_prompt(watching(path, video_end=1)),
        ),
        ({"prompt": "what?", "video": {"title": "x", "views": 3}}, chat.encode_prompt("what?")),
    ]:
        for same in (row, chat.image_reader.rows.for_json(row)):
            assert (
                chat.encode_prompt(chat.image_reader.rows.shown(same, tmp_path)["prompt"])
                == expected
            )


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "<video>q", "video": None}, "0 videos, and places for 1"),
        ({"prompt": watching([])}, "0 videos, and places for 1"),
        ({"prompt": watching(["absent.png"])}, "Frame 1 of a video"),
        ({"prompt": "q", "video": "empty.mp4"}, "its file is empty"),
        *(
            (
                {"prompt": [{"role": "user", "content": [{"type": key, key: {"url": ""}}]}]},
                "cannot be read",
            )
            for key in ("image_url", "video_url")
        ),
    ],
)
def test_a_row_that_lacks_its_video_is_faulty(folders, tmp_path, row, words):
    chat = chat_of(Source(folders["qwen3.5"]))
    (tmp_path / "empty.mp4").touch()
    with pytest.raises(ArenoError, match=words):
        chat.encode_prompt(chat.image_reader.rows.shown(row, tmp_path)["prompt"])


def test_few_videos_are_decoded_before_a_run_starts(project, folders, monkeypatch):
    decoded, frames = [], VideoFile.frames
    monkeypatch.setattr(VideoFile, "frames", lambda *a: decoded.append(1) or frames(*a))
    data = Path(write("a.mp4", moving(8))).read_bytes()
    for number in range(100):
        Path(f"{number}.mp4").write_bytes(data)
    write_rows(
        "rows.jsonl",
        [{"prompt": "q", "video": f"{n}.mp4", "videos": "a.mp4" * (n == 0)} for n in range(100)],
    )
    output = succeeds(f"run recipe.toml --ckpt {folders['qwen3.5']} --eval-share 0 --dry-run")
    assert 10 < len(decoded) < 25 and "Not shown to the model: the column 'video'" in output


def test_a_video_column_of_datasets_is_read_from_parquet(project, folders):
    table = {
        "prompt": ["<video>Why?"],
        "video": [{"bytes": Path(write("a.mp4", moving(8))).read_bytes(), "path": "a.mp4"}],
    }
    rows = datasets.Dataset.from_dict(table).cast_column("video", datasets.Video())
    rows.to_parquet("rows.parquet")
    succeeds(
        f"run recipe.toml --ckpt {folders['qwen3.5']} --dataset-path rows.parquet --max-steps 1"
    )
    write_rows("rows.jsonl", [{"prompt": "Why?", "video": "a.mp4"}])
    succeeds(f"run recipe.toml --ckpt {folders['qwen3.5']} --save-path plain --max-steps 1")
    ours, plain = (lines(f"{run}/metrics.jsonl")[0] for run in ("out", "plain"))
    assert ours["rollout/entropy"] == plain["rollout/entropy"]
    flags = "--dataset-path rows.parquet --max-new-tokens 1 --output made.jsonl"
    succeeds(f"generate --ckpt {folders['qwen3.5']} {flags}")
    assert lines("made.jsonl")[0]["video"] == videos.data_url("a.mp4").replace("/mp4", "/*")


@pytest.mark.parametrize("name", ["qwen3.5", slow("qwen3-vl"), slow("qwen2.5-vl")])
def test_rl_learns_a_task_that_needs_the_order_of_the_frames(project, folders, name):
    Path("data").mkdir()
    red, blue = (numpy.array(Image.new("RGB", (16, 16), colour)) for colour in ("red", "blue"))
    write("data/0.mp4", [red, red, blue, blue], fps=2, qp="0")
    write("data/1.mp4", [blue, blue, red, red], fps=2, qp="0")
    write_rows(
        "data/rows.jsonl", [{"prompt": "?", "video": f"{n}.mp4", "answer": n} for n in (0, 1)]
    )
    encode = chat_of(Source(folders[name])).encode_prompt
    one, other = (
        [t.image.inputs["pixel_values"] for t in encode(watching(f"data/{n}.mp4")) if t < 0]
        for n in (0, 1)
    )
    assert torch.equal(torch.stack(one), torch.stack(other[::-1]))  # only the order differs
    # No answer passes both rows, so without the order, a half is the most there is.
    Path("reward.py").write_text("def reward_fn(r): return r.tokens[-1] % 2 == r.answer")
    succeeds(
        f"run recipe.toml --ckpt {folders[name]} --dataset-path data/rows.jsonl --algo grpo "
        "--reward-in-process --max-new-tokens 1 --n-samples 64 --temperature 0.3 --lr 3e-3 "
        "--max-steps 40"
    )
    rewards = [line["rollout/rewards_mean"] for line in lines("out/metrics.jsonl")]
    assert rewards[0] < 0.65 and sum(rewards[-3:]) / 3 > 0.9
