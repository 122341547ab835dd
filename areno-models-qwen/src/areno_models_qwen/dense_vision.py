"""Qwen2.5-VL is Qwen2 with a vision tower, and Qwen3-VL is Qwen3 with one. Both use M-RoPE."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModel
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)

from areno.plugin import (
    DENSE_WEIGHT_NAMES,
    SPARSE_WEIGHT_NAMES,
    Block,
    Cache,
    Decoder,
    DecoderConfig,
    Forest,
    ImageReader,
    ModelAdapter,
    Place,
    Vision,
    dense_decoder,
    renamed,
)
from areno_models_qwen.sparse import sparse_mlp
from areno_models_qwen.video import Qwen2_5VideoReader, Qwen3VideoReader, QwenVideoReader
from areno_models_qwen.vision import QwenImageReader, encode_image, run_tower


def _configs(config: dict[str, Any], **rope: Any) -> tuple[Any, Any]:
    """Returns the text model's config, with defaults for `rope`, and the tower's."""
    hf = AutoConfig.for_model(**config)
    text = hf.text_config
    text.rope_parameters = rope | text.rope_parameters
    text.tie_word_embeddings = hf.tie_word_embeddings
    return text, hf.vision_config


class Qwen2_5VL(ModelAdapter):
    video_reader: type[QwenVideoReader] = Qwen2_5VideoReader
    weight_names = {
        **renamed(DENSE_WEIGHT_NAMES, "model.", "model.language_model."),
        "vision": "model",
    }

    def build(self, config: dict[str, Any]) -> Decoder:
        text, tower = _configs(config, mrope_section=(16, 24, 24), mrope_in_blocks=True)
        build: Any = Qwen2_5_VisionTransformerPretrainedModel._from_config
        vision = Vision(lambda: {"visual": build(tower)}, encode_image)
        return dense_decoder(text, qkv_bias=True, assemble=partial(Decoder, vision=vision))

    def locate(self, stored_name: str) -> Place:
        name = re.sub(r"^model\.(?!language_model|visual)", "model.language_model.", stored_name)
        return Place(re.sub(r"^visual\.", "model.visual.", name))

    def image_reader(self, config: dict[str, Any], folder: Path) -> ImageReader:
        hf = AutoConfig.for_model(**config)
        return QwenImageReader(hf, folder, self.video_reader(hf, folder))


def _encode_in_levels(modules: Any, inputs: Any) -> Tensor:
    output = run_tower(modules, inputs)
    return torch.cat([output.pooler_output, *output.deepstack_features], dim=1)


class DeepStackBlock(Block):
    is_batch_invariant = True

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None, *added: Tensor) -> Tensor:
        return sum(added, super().forward(x, forest, cache))


class DeepStackDecoder(Decoder):
    """Each of the first layers adds features from inside the tower to an image's tokens."""

    def __init__(self, config: DecoderConfig, blocks: Iterable[Block], tower: Any) -> None:
        vision = Vision(lambda: {"visual": AutoModel.from_config(tower)}, _encode_in_levels)
        super().__init__(config, (DeepStackBlock(config, b.mixer, b.mlp) for b in blocks), vision)
        self._levels = len(tower.deepstack_visual_indexes)

    def embed(self, forest: Forest, scale: float | None = None) -> Tensor:
        x, size = self.look_up(forest.tokens), self.config.hidden_size
        if not forest.image_places:
            return x
        assert self.vision is not None
        x, *levels = self.vision.fill_in(F.pad(x, (0, self._levels * size)), forest).split(size, 1)
        vars(x)["levels"] = levels
        return x

    def layer_inputs(self, embeddings: Tensor, forest: Forest) -> Iterable[tuple[Any, ...]]:
        return chain(zip(vars(embeddings).get("levels", ())), repeat(()))


class Qwen3VL(Qwen2_5VL):
    video_reader = Qwen3VideoReader

    def build(self, config: dict[str, Any]) -> Decoder:
        text, tower = _configs(config, mrope_section=(24, 20, 20))
        biases = dict.fromkeys(("qkv_bias", "out_bias"), text.attention_bias)
        assemble, experts = partial(DeepStackDecoder, tower=tower), partial(sparse_mlp, text)
        return dense_decoder(text, **biases, qk_norm=True, other_mlp=experts, assemble=assemble)


class Qwen3VLMoe(Qwen3VL):
    weight_names = {
        **renamed(SPARSE_WEIGHT_NAMES, "model.", "model.language_model."),
        "vision": "model",
    }

    def locate(self, stored_name: str) -> Place:
        """The published experts are stored as [in, out], and `transformers` saves either way."""
        place = ModelAdapter.locate(self, super().locate(stored_name).name)
        return replace(place, may_be_transposed=place.index is None and ".experts." in place.name)


QWEN2_5_VL, QWEN3_VL, QWEN3_VL_MOE = Qwen2_5VL(), Qwen3VL(), Qwen3VLMoe()
