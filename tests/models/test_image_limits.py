"""An image is scaled to the limits of its part, of the user and of its model's family."""

import json
from pathlib import Path

import openai
import pytest
import torch
import transformers
from PIL import Image

from areno.api import ArenoError
from areno.batch.tokens import Marked
from areno.checkpoint.chat import chat_of
from areno.checkpoint.source import Source
from areno_models_common.sources import data_url
from areno_models_common.visual_rows import VisualRows
from helpers import families
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.pictures import noise, png
from helpers.servers import serving

# As Qwen3-VL's published processor has them. A token stands for 32 by 32 pixels.
PUBLISHED = {"shortest_edge": 65_536, "longest_edge": 16_777_216}


def published_processor(**size):
    return transformers.Qwen2VLImageProcessorPil(patch_size=16, size=PUBLISHED | size)


@pytest.fixture
def qwen(with_template):
    """A tiny model, for which a token stands for 8 by 8 pixels."""
    size = {"shortest_edge": 64, "longest_edge": 1 << 24}
    folder = with_template("qwen3-vl")
    transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size).save_pretrained(folder)
    return folder


def question(source, **limits):
    parts = [{"type": "image", "image": source, **limits}, {"type": "text", "text": "what?"}]
    return [{"role": "user", "content": parts}]


def shown(folder, prompt, limit=None):
    chat = chat_of(Source(folder))
    chat.max_image_pixels = limit
    return [*dict.fromkeys(t.image for t in chat.encode_prompt(prompt) if isinstance(t, Marked))]


@pytest.mark.parametrize(
    ("limit", "tokens"), [(None, 768), (0, 11_844), (200_000, 192), (2_000_000, 1938)]
)
def test_a_photo_of_twelve_megapixels_is_shrunk_unless_the_limit_is_off(qwen, limit, tokens):
    published_processor().save_pretrained(qwen)
    (image,) = shown(qwen, question(Image.new("RGB", (4032, 3024))), limit)
    assert image.size == tokens


@pytest.mark.parametrize(
    ("limits", "limit", "size"),
    [
        ({"max_pixels": 100_000}, None, {"longest_edge": 100_000}),
        ({"max_pixels": 20_000}, None, {"shortest_edge": 1, "longest_edge": 20_000}),
        ({"min_pixels": 1_000_000}, None, {"shortest_edge": 1_000_000}),
        ({"max_pixels": 100_000}, 200_000, {"longest_edge": 100_000}),
        ({"max_pixels": 900_000}, 200_000, {"longest_edge": 200_000}),
        ({"min_pixels": 900_000}, 200_000, {"longest_edge": 200_000}),
    ],
)
def test_a_parts_limits_give_the_pixels_that_the_processor_gives(qwen, limits, limit, size):
    published_processor().save_pretrained(qwen)
    (image,) = shown(qwen, question(picture := noise(0, 640, 480), **limits), limit)
    expected = published_processor(**size)([picture], return_tensors="pt")
    assert torch.equal(image.inputs["pixel_values"], expected["pixel_values"])


def test_one_picture_at_two_sizes_is_two_images_in_any_spelling(qwen):
    url = data_url(png(noise(0, 64, 64)))
    inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    parts = [
        {"type": "image", "image": url, "max_pixels": None},
        {"type": "image_url", "image_url": {"url": url, "max_pixels": 1024}},
        {"type": "image", "source": inline, "max_pixels": 256},
    ]
    chat = [{"role": "user", "content": parts}]
    images = shown(qwen, chat)
    assert [each.size for each in images] == [64, 16, 4]
    assert len({each.digest for each in images}) == 3
    for_an_agent = VisualRows(("image",)).for_request(
        {"prompt": [{"role": "user", "content": parts[:2]}]}, Path()
    )
    assert [each.size for each in shown(qwen, for_an_agent["prompt"])] == [64, 16]
    with pytest.warns(UserWarning, match="Not used: an image's min_pixels and max_pixels"):
        assert [each.size for each in shown(qwen, chat, 0)] == [64] * 3


@pytest.mark.parametrize("value", [0, -5, "many", float("inf")])
def test_a_limit_that_is_no_count_is_refused(qwen, value):
    with pytest.raises(ArenoError, match="'max_pixels' is"):
        shown(qwen, question(noise(0), max_pixels=value))


@pytest.mark.parametrize(
    ("limits", "limit", "size"),
    [({}, None, (80, 48)), ({}, 960, (40, 24)), ({"min_pixels": 15_360}, None, (160, 96))],
)
def test_another_familys_image_is_scaled_before_its_processor(with_template, limits, limit, size):
    picture = noise(0, 80, 48)
    (image,) = shown(with_template("minicpm"), question(picture, **limits), limit)
    expected = families.PROCESSORS["minicpm"]()([picture.resize(size)], return_tensors="pt")
    assert torch.equal(image.inputs["pixel_values"], expected["pixel_values"])


@pytest.fixture
def photos(project):
    noise(0, 128, 128).save("photo.png")
    write_rows("rows.jsonl", [{"prompt": "what?", "image": "photo.png", "answer": "a"}] * 4)


@pytest.mark.parametrize(
    "command",
    [
        "train --algo grpo --reward length=2 --max-steps 1 --max-context-len 200",
        "train --algo grpo --reward length=2 --max-steps 1 --max-prompt-tokens 100",
        "eval --reward length=2 --max-context-len 200",
        "generate --output out.jsonl --max-context-len 200",
    ],
)
def test_a_row_that_is_too_long_says_how_much_is_images(qwen, photos, command):
    command += f" --ckpt {qwen} --dataset-path rows.jsonl --max-new-tokens 2"
    result = areno(command)
    assert result.exit_code == 1 and "Images take 256 of its tokens" in result.output
    succeeds(f"{command} --max-image-pixels 1024")


def test_the_server_honours_the_limits_and_says_how_much_is_images(qwen):
    def prompt_tokens(client, side, **limits):
        messages = question(data_url(png(noise(0, side, side))), **limits)
        reply = client.chat.completions.create(model="m", messages=messages, max_tokens=1)
        return reply.usage.prompt_tokens

    with serving(qwen, max_image_pixels=4096) as client:
        text = prompt_tokens(client, 8) - 1
        assert prompt_tokens(client, 128) == prompt_tokens(client, 128, max_pixels=1e6) == text + 64
        assert prompt_tokens(client, 128, max_pixels=1024) == text + 16
        with pytest.raises(openai.BadRequestError, match="'max_pixels' is"):
            prompt_tokens(client, 128, max_pixels="all")
    with serving(qwen) as client, pytest.raises(openai.BadRequestError, match="Images take 16384"):
        prompt_tokens(client, 1024, max_pixels=1 << 20)


def test_a_run_from_before_the_limit_resumes_with_the_pixels_that_it_had(qwen, photos):
    def train(flags):
        run = "--algo sft --dataset-path rows.jsonl --batch-size 1 --lr 1e-3 --lr-decay-steps 2"
        succeeds(f"train --ckpt {qwen} {run} --resume {flags}")
        return lines(f"{flags.split()[1]}/metrics.jsonl")[-1]["train/loss"]

    reply = {"role": "assistant", "content": "a"}
    write_rows("rows.jsonl", [{"messages": [*question("photo.png", max_pixels=256), reply]}] * 4)
    train("--save-path old --max-steps 1 --max-image-pixels 0")
    stored = json.loads((path := Path("old/config.json")).read_text())
    del stored["max_image_pixels"]
    stored["given"].remove("max_image_pixels")
    path.write_text(json.dumps(stored))
    resumed = train("--save-path old --max-steps 2")
    assert resumed == train("--save-path unbroken --max-steps 2 --max-image-pixels 0")
    assert resumed != train("--save-path new --max-steps 2")
