"""Builds MiniCPM-V 4.6.

An image becomes an overview and up to nine slices, whose tokens take sequential positions, as text
does.
"""

from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import MiniCPMV4_6Config, MiniCPMV4_6ImageProcessorPil
from transformers.models.minicpmv4_6.modeling_minicpmv4_6 import (
    MiniCPMV4_6Merger,
    MiniCPMV4_6VisionModel,
)

from areno.plugin import Decoder, ImageReader, ModelAdapter, Prepared, Vision
from areno_models_qwen.hybrid import hybrid_decoder
from areno_models_qwen.vision import TEXT_WEIGHT_NAMES


class MiniCPMImageReader(ImageReader):
    def __init__(self, hf: Any, folder: Path) -> None:
        self.placeholder, self._folder = hf.image_token_id, folder
        self._patches_a_token = 4 if hf.downsample_mode == "4x" else 16

    @cached_property
    def _processor(self) -> Any:
        return MiniCPMV4_6ImageProcessorPil.from_pretrained(self._folder)

    def prepare(self, picture: Any, number: int, tokenizer: Any) -> Prepared:
        inputs = dict(self._processor([picture], return_tensors="pt"))
        mark = tokenizer.convert_ids_to_tokens(self.placeholder)
        counts = (inputs["target_sizes"].prod(-1) // self._patches_a_token).tolist()

        def within(kind: str, text: str) -> str:
            return (
                getattr(tokenizer, f"{kind}_start_token", f"<{kind}>")
                + text
                + getattr(tokenizer, f"{kind}_end_token", f"</{kind}>")
            )

        slices = [within("slice", mark * count) for count in counts[1:]]
        columns = int(inputs["grids"][0][1])
        rows = ("".join(slices[i : i + columns]) for i in range(0, len(slices), columns or 1))
        label = within("image_id", str(number)) if self._processor.use_image_id else ""
        text = label + within("image", mark * counts[0]) + "\n".join(rows)
        return Prepared(tokenizer.encode(text, add_special_tokens=False), inputs)


def _encode(merges_early: bool, modules: Any, inputs: Any) -> Tensor:
    sizes = inputs["target_sizes"]
    patches = modules.vision_tower(
        inputs["pixel_values"], target_sizes=sizes, use_vit_merger=merges_early
    )
    return torch.cat(
        modules.merger(patches.last_hidden_state, sizes // 2 if merges_early else sizes)
    )


class MiniCPMV(ModelAdapter):
    weight_names = {**TEXT_WEIGHT_NAMES, "vision": "model"}

    def build(self, config: dict[str, Any]) -> Decoder:
        hf: Any = MiniCPMV4_6Config.from_dict(config)
        vision = Vision(
            lambda: {
                "vision_tower": MiniCPMV4_6VisionModel._from_config(hf.vision_config),
                "merger": MiniCPMV4_6Merger(hf),
            },
            partial(_encode, hf.downsample_mode != "4x"),
        )
        return hybrid_decoder(hf.text_config, hf.tie_word_embeddings, vision)

    def image_reader(self, config: dict[str, Any], folder: Path) -> ImageReader:
        return MiniCPMImageReader(MiniCPMV4_6Config.from_dict(config), folder)


MINICPM_V = MiniCPMV()
