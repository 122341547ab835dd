"""These helpers make images, and chats that show them."""

import io

import numpy
from PIL import Image


def noise(seed, width=40, height=24):
    return Image.fromarray(
        numpy.random.default_rng(seed).integers(0, 256, (height, width, 3), numpy.uint8)
    )


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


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
