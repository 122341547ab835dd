"""A row's images reach its prompt, or the user is told why not."""

from pathlib import Path

from helpers.commands import areno as command
from helpers.commands import succeeds, write_rows
from helpers.pictures import noise, png


def test_sft_rows_place_their_images_and_a_bad_one_names_its_line(project, with_template):
    noise(0).save("a.png")
    chat = [
        {"role": "user", "content": "see <image> there"},
        {"role": "assistant", "content": "ok"},
    ]
    write_rows("rows.jsonl", [{"messages": chat, "images": ["a.png"]}])
    line = f"train --algo sft --ckpt {with_template('qwen3.5')} --dataset-path rows.jsonl"
    assert f"see <|vision_start|>{'<|image_pad|>' * 15}<|vision_end|> there" in succeeds(
        f"{line} --dry-run"
    )
    succeeds(f"{line} --max-steps 1")
    Path("a.png").write_text("no picture")
    assert "line 1: An image cannot be read" in command(line).output


def test_an_image_is_shown_once_or_warned_of(project, with_template):
    Path("plain").write_bytes(png(noise(0)))
    inline = [
        {
            "role": "user",
            "content": [
                {"type": "image", "image": "plain"},
                {"type": "text", "text": "q", "image": None},
            ],
        }
    ]
    line = f"train --algo sft --ckpt {with_template('qwen3.5')} --dataset-path rows.jsonl --dry-run"
    for row, count in [
        ({"prompt": "q", "image": "plain"}, 1),
        ({"prompt": inline}, 1),
        ({"prompt": inline, "image": "plain"}, 1),
        ({"prompt": "q", "image": "ubuntu:24.04"}, 0),
        ({"prompt": "q", "image": "A" * 5000}, 0),
    ]:
        write_rows("rows.jsonl", [row | {"response": "ok"}])
        output = succeeds(line)
        assert output.count("<|vision_start|>") == count and ("not shown" in output) == (not count)
