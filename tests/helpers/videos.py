"""These helpers make videos, tiny checkpoints that take them, and the reference for both."""

import base64
import json
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import numpy
import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from helpers import families

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|' + p.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def moving(count, width=48, height=32, seed=0):
    """Returns the frames of a pattern that slides, so that no two are alike."""
    rng = numpy.random.default_rng(seed)
    wide = rng.integers(0, 256, (height // 4, (width + count) // 4 + 1, 3), numpy.uint8)
    wide = wide.repeat(4, 0).repeat(4, 1)
    return [wide[:, i : i + width] for i in range(count)]


def write(path, frames, fps=10, codec="libx264", container=None, **options):
    with av.open(str(path), "w", options=container or {}) as file:
        stream = file.add_stream(codec, fps, options=options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame.copy(), format="rgb24")))
        file.mux(stream.encode())
    return str(path)


def data_url(path):
    return f"data:video/mp4;base64,{base64.b64encode(Path(path).read_bytes()).decode()}"


def watching(source, **fields):
    parts = [{"type": "video", "video": source, **fields}, {"type": "text", "text": "what?"}]
    return [{"role": "user", "content": parts}]


def checkpoint(source, folder, **settings):
    """Copies a tiny Qwen, with a template and a video processor's `settings`. As Qwen's own does,
    its tokenizer has a token for a colon and the bracket that a time starts with."""
    shutil.copytree(source, folder)
    words = json.loads(families.tokenizer().backend_tokenizer.to_str())
    words["model"]["vocab"] |= {token["content"]: token["id"] for token in words["added_tokens"]}
    words["model"]["vocab"][":<"] = len(words["model"]["vocab"])
    words["model"]["merges"].append([":", "<"])
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(words)),
        eos_token="<|im_end|>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    if settings:  # Qwen2.5-VL is published with none, and takes those for images
        settings = {"patch_size": 4, "video_processor_type": "Qwen3VLVideoProcessor"} | settings
        (folder / "video_preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def with_torchvision(*jobs):
    """Returns the token ids and logits for each job, which has a `folder` and a `chat`."""
    if not Path(sys.prefix, "oracle/torchvision").is_dir():
        pytest.skip("needs the torchvision that `make dev` installs")
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "jobs.pickle")).write_bytes(pickle.dumps(jobs))
        script = Path(__file__).parents[1] / "scripts/processor_oracle.py"
        subprocess.run([sys.executable, script, file], check=True)
        return pickle.loads(file.read_bytes())
