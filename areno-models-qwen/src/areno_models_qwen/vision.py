"""Builds Qwen3.5 with its vision tower."""

import itertools
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoConfig, AutoModel, Qwen2VLImageProcessorPil

from areno.plugin import (
    Decoder,
    ImageReader,
    ModelAdapter,
    PixelLimits,
    Prepared,
    VideoReader,
    Vision,
    renamed,
)
from areno_models_qwen.hybrid import WEIGHT_NAMES, hybrid_decoder
from areno_models_qwen.video import Qwen3VideoReader

TEXT_WEIGHT_NAMES = renamed(WEIGHT_NAMES, "model.", "model.language_model.")
# The published processors allow 16,384 tokens. This many leave room for a question in a prompt.
_DEFAULT_IMAGE_TOKENS = 768


class QwenImageReader(ImageReader):
    def __init__(self, hf: Any, folder: Path, videos: VideoReader) -> None:
        self.placeholder, self.videos = hf.image_token_id, videos
        self._merge, self._folder = hf.vision_config.spatial_merge_size, folder

    @cached_property
    def _processor(self) -> Any:
        return Qwen2VLImageProcessorPil.from_pretrained(self._folder)

    def prepare(self, picture: Any, number: int, tokenizer: Any) -> Prepared:
        return self._prepared(picture)

    def prepare_within(
        self, picture: Any, number: int, tokenizer: Any, limits: PixelLimits
    ) -> Prepared:
        own, token_area = self._processor.size, (self._processor.patch_size * self._merge) ** 2
        least = limits.min_pixels or own.shortest_edge
        default = min(own.longest_edge, _DEFAULT_IMAGE_TOKENS * token_area)
        most = limits.max_pixels or max(default, least)
        return self._prepared(
            picture, size={"shortest_edge": min(least, most), "longest_edge": most}
        )

    def _prepared(self, picture: Any, **options: Any) -> Prepared:
        inputs = dict(self._processor([picture], return_tensors="pt", **options))
        _, rows, columns = (inputs["image_grid_thw"][0] // self._merge).tolist()
        grid = list(itertools.product([0], range(rows), range(columns)))
        return Prepared([self.placeholder] * len(grid), inputs, grid)


def run_tower(modules: Any, inputs: Any) -> Any:
    pixels = inputs["pixel_values"]
    if "mean" in inputs:  # a video's frames wait as bytes, in a quarter of the memory
        pixels = (pixels - inputs["mean"]) / inputs["std"]
    return modules.visual(pixels, grid_thw=inputs["image_grid_thw"])


def encode_image(modules: Any, inputs: Any) -> Tensor:
    return run_tower(modules, inputs).pooler_output


class Qwen3_5WithVision(ModelAdapter):
    weight_names = {**TEXT_WEIGHT_NAMES, "vision": "model"}

    def build(self, config: dict[str, Any]) -> Decoder:
        hf = AutoConfig.for_model(**config)
        vision = Vision(lambda: {"visual": AutoModel.from_config(hf.vision_config)}, encode_image)
        return hybrid_decoder(hf.text_config, hf.tie_word_embeddings, vision)

    def image_reader(self, config: dict[str, Any], folder: Path) -> ImageReader:
        hf = AutoConfig.for_model(**config)
        return QwenImageReader(hf, folder, Qwen3VideoReader(hf, folder))


QWEN3_5_WITH_VISION = Qwen3_5WithVision()
