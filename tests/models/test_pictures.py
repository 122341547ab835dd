"""Image files are decoded to RGB."""

from PIL import Image

from areno_models_common.sources import read_picture
from helpers.pictures import png


def test_transparent_parts_become_white():
    drawing = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    assert read_picture(png(drawing))[0].tobytes() == bytes([0] * 3 + [255] * 3)
