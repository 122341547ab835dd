"""Adds Gemma 4's vision tower. An audio tower is kept in exports, but never run."""

from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import AutoModel, Gemma4Config, Gemma4ImageProcessorPil
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

from areno.plugin import Decoder, ImageReader, ModelAdapter, Prepared, Vision, renamed
from areno_models_gemma.text import WEIGHT_NAMES, GemmaDecoder


class GemmaImageReader(ImageReader):
    def __init__(self, hf: Any, folder: Path) -> None:
        self.placeholder, self._hf, self._folder = hf.image_token_id, hf, folder

    @cached_property
    def _processor(self) -> Any:
        return Gemma4ImageProcessorPil.from_pretrained(self._folder)

    def prepare(self, picture: Any, number: int, tokenizer: Any) -> Prepared:
        inputs = dict(self._processor([picture], return_tensors="pt"))
        marks = [self.placeholder] * int(inputs["num_soft_tokens_per_image"][0])
        return Prepared([self._hf.boi_token_id, *marks, self._hf.eoi_token_id], inputs)


def _encode(modules: Any, inputs: Any) -> Tensor:
    pooled = modules.vision_tower(inputs["pixel_values"], inputs["image_position_ids"])
    return modules.embed_vision(pooled.last_hidden_state)


class Gemma4WithVision(ModelAdapter):
    weight_names = {**renamed(WEIGHT_NAMES, "model.", "model.language_model."), "vision": "model"}

    def build(self, config: dict[str, Any]) -> Decoder:
        hf: Any = Gemma4Config.from_dict(config)

        def tower() -> dict[str, nn.Module]:
            return {
                "vision_tower": AutoModel.from_config(hf.vision_config),
                "embed_vision": Gemma4MultimodalEmbedder(hf.vision_config, hf.text_config),
            }

        vision = Vision(tower, _encode) if hf.vision_config else None
        return GemmaDecoder(hf.text_config, hf.tie_word_embeddings, vision)

    def image_reader(self, config: dict[str, Any], folder: Path) -> ImageReader | None:
        hf = Gemma4Config.from_dict(config)
        return GemmaImageReader(hf, folder) if hf.vision_config else None


GEMMA4_WITH_VISION = Gemma4WithVision()
