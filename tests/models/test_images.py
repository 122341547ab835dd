"""Images, from datasets, requests and agents, against `transformers`' own forward pass."""

import base64
import http.server
import io
import threading
from pathlib import Path

import numpy
import openai
import pytest
import torch
import transformers
from PIL import Image

import areno
import families
from areno.api import SamplingParams, TrainSequence, grpo_loss_fn
from areno.batch.tokens import ids_of
from areno.chat.images import read_picture
from areno.checkpoint.chat import chat_of
from areno.checkpoint.source import Source
from areno.nn.vision import Vision
from commands import areno as command
from commands import lines, succeeds, write_rows
from test_serve import serving

SEEING = ["qwen3.5", "qwen3.5-moe", "gemma4-e2b", "gemma4-26b", "minicpm"]


def noise(seed, width=40, height=24):
    return Image.fromarray(
        numpy.random.default_rng(seed).integers(0, 256, (height, width, 3), numpy.uint8)
    )


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(picture):
    return f"data:image/png;base64,{base64.b64encode(png(picture)).decode()}"


def asking(*sources):
    parts = [
        part
        for s in sources
        for part in (
            {"type": "image_url", "image_url": {"url": s}},
            {"type": "text", "text": "what?"},
        )
    ]
    return [{"role": "user", "content": parts}]


@pytest.fixture
def model(family, shared, tmp_path):
    return lambda name: families.with_real_template(
        family(name, True), tmp_path / name, name, shared
    )


def transformers_logprobs(folder, name, tokens, pictures):
    oracle = getattr(transformers, families.FAMILIES[name][0]).from_pretrained(folder)
    inputs = dict(families.PROCESSORS[name.split("-")[0]]()(pictures, return_tensors="pt"))
    inputs = {
        k: v
        for k, v in inputs.items()
        if k not in ("num_soft_tokens_per_image", "grids", "num_patches_per_image")
    }
    ids = torch.tensor([ids_of(tokens)])
    kinds = (
        {}
        if name == "minicpm"
        else {"mm_token_type_ids": (ids == oracle.config.image_token_id).int()}
    )
    logits = oracle(input_ids=ids, **inputs, **kinds).logits[0, :-1]
    return logits.log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].tolist()


@pytest.mark.parametrize("name", SEEING)
def test_sampling_and_training_see_what_transformers_sees(model, monkeypatch, name):
    folder, encoded = model(name), []
    known = Vision._embeddings
    monkeypatch.setattr(
        Vision,
        "_embeddings",
        lambda v, i, x: encoded.append(i.digest not in v._known) or known(v, i, x),
    )
    monkeypatch.setattr("areno.trainer.memory_plan._CPU_PASS", 20)
    # The same text and sizes, so only the pixels keep the two prompts' caches apart.
    pairs = [[noise(0), noise(1, 24, 32)], [noise(0), noise(2, 24, 32)]]
    with areno.Trainer(1, folder) as trainer:
        params = SamplingParams(max_new_tokens=5, ignore_eos=True, seed=3)
        results = trainer.rollout_batch([asking(*pair) for pair in pairs], 3, params)
        rows = [
            TrainSequence.from_rollout(r.prompt_tokens, s, 1) for r in results for s in r.sequences
        ]
        assert trainer.train(rows, grpo_loss_fn)["logprob_gap_max"] < 1e-4
    assert sum(encoded) == 3
    for row, pictures in zip(rows[::3], pairs, strict=True):
        expected = transformers_logprobs(folder, name, row.tokens, pictures)[-5:]
        assert row.logprobs[-5:] == pytest.approx(expected, abs=2e-4)


def test_minicpms_slices_are_laid_out_as_its_processor_does(model):
    chat = chat_of(Source(model("minicpm")))
    kind, processor = transformers.MiniCPMV4_6Processor, families.PROCESSORS["minicpm"]()
    names = {
        f"{k}_{edge}_token": f"<{slash}{k}>"
        for k in ("image", "slice")
        for edge, slash in (("start", ""), ("end", "/"))
    }
    theirs = type("Stand", (), names | {"image_token": "<|image_pad|>", "slice_mode": True})
    text = kind.replace_image_token(
        theirs, processor([noise(0)], return_tensors="pt"), 0, image_token_divisor=16
    )
    assert "<slice>" in text and f"<image_id>0</image_id>{text}" in chat.decode(
        chat.encode_prompt(asking(noise(0)))
    )


@pytest.mark.parametrize("flags", ["", "--unfreeze-mm-tower", "--world-size 2"])
def test_rl_learns_a_task_that_needs_the_image(project, model, flags):
    Path("data").mkdir()
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(f"data/{colour}.png")
    rows = [
        {"prompt": "Which?", "image": f"{colour}.png", "answer": n}
        for n, colour in enumerate(("red", "blue"))
    ]
    write_rows("data/rows.jsonl", rows)
    # No answer passes both rows, so without the image, a half is the most there is.
    Path("reward.py").write_text("def reward_fn(r): return r.tokens[-1] % 2 == r.answer")
    folder = model("qwen3.5")
    succeeds(
        f"run recipe.toml --ckpt {folder} --dataset-path data/rows.jsonl "
        "--reward-in-process --algo grpo "
        f"--max-new-tokens 1 --n-samples 64 --temperature 0.3 --lr 3e-3 --max-steps 40 {flags}"
    )
    rewards = [line["rollout/rewards_mean"] for line in lines("out/metrics.jsonl")]
    assert rewards[0] < 0.65 and sum(rewards[-3:]) / 3 > 0.9
    towers = [
        transformers.AutoModelForImageTextToText.from_pretrained(p).model.visual.merger
        for p in (folder, "out/final")
    ]
    assert torch.equal(*(tower.linear_fc1.weight for tower in towers)) == ("unfreeze" not in flags)


def test_sft_rows_place_their_images_and_a_bad_one_names_its_line(project, model):
    noise(0).save("a.png")
    chat = [
        {"role": "user", "content": "see <image> there"},
        {"role": "assistant", "content": "ok"},
    ]
    write_rows("rows.jsonl", [{"messages": chat, "images": ["a.png"]}])
    line = f"train --algo sft --ckpt {model('qwen3.5')} --dataset-path rows.jsonl"
    assert f"see <|vision_start|>{'<|image_pad|>' * 15}<|vision_end|> there" in succeeds(
        f"{line} --dry-run"
    )
    succeeds(f"{line} --max-steps 1")
    Path("a.png").write_text("no picture")
    assert "line 1: An image cannot be read" in command(line).output


def test_the_server_takes_data_urls_and_fetches_only_if_told_to(model):
    class Files(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(png(noise(0)))

    def odds(client, source):
        options = {"max_tokens": 1, "temperature": 0, "logprobs": True}
        return (
            client.chat.completions.create(model="m", messages=asking(source), **options)
            .choices[0]
            .logprobs.content[0]
            .logprob
        )

    asked, folder = [], model("gemma4-26b")
    with http.server.HTTPServer(("127.0.0.1", 0), Files) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{files.server_port}/a.png"
        with serving(folder) as client:
            expected = odds(client, data_url(noise(0)))
            assert expected != odds(client, data_url(noise(1)))
            for source in (url, str(folder / "config.json"), "data:image/png;base64,AAAA"):
                with pytest.raises(openai.BadRequestError):
                    odds(client, source)
        assert not asked
        with serving(folder, fetch=True) as client:
            assert odds(client, url) == expected
        files.shutdown()


def test_an_agents_turns_may_bring_images(project, model):
    Path("agent.py").write_text(
        f"""
import random
def run_episode(example, client):
    messages = []
    for asked in {[asking(data_url(noise(seed))) for seed in range(2)]}:
        messages += asked
        reply = client.chat.completions.create(model="m", messages=messages)
        messages.append(reply.choices[0].message)
    return random.random()
"""
    )
    succeeds(
        f"train --ckpt {model('gemma4-e2b')} --dataset-path rows.jsonl "
        "--agent-fn agent.py --save-path out "
        "--batch-size 1 --n-samples 2 --max-new-tokens 3 --max-steps 1"
    )
    assert lines("out/metrics.jsonl")[0]["train/logprob_gap_max"] < 1e-4
    contexts = [sample["contexts"] for sample in lines("out/samples.jsonl")]
    assert all("".join(text for text, _ in only).count("<|image>") == 2 for (only,) in contexts)


def test_an_image_is_shown_once_or_warned_of(project, model):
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
    line = f"train --algo sft --ckpt {model('qwen3.5')} --dataset-path rows.jsonl --dry-run"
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


def test_transparent_parts_become_white():
    drawing = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    assert read_picture(png(drawing))[0].tobytes() == bytes([0] * 3 + [255] * 3)


def test_an_agent_can_forward_its_rows_images(project, model):
    noise(0).save("a.png")
    write_rows("rows.jsonl", [{"prompt": "q", "image": "a.png"}])
    Path("agent.py").write_text(
        "import random\n"
        "def run_episode(example, client):\n"
        "    client.chat.completions.create(model='m', messages=example['prompt'])\n"
        "    return random.random()\n"
    )
    succeeds(
        f"train --ckpt {model('qwen3.5')} --dataset-path rows.jsonl --agent-fn agent.py "
        "--save-path out --batch-size 1 --n-samples 2 --max-new-tokens 3 --max-steps 1"
    )
    assert "<|image_pad|>" * 15 in lines("out/samples.jsonl")[0]["contexts"][0][0][0]
