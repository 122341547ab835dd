"""Qwen3-Next is Qwen3.5-MoE's language model, with the delta net's projections laid out by head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3NextConfig

from areno.plugin import Decoder, Linear, ModelAdapter
from areno_models_qwen.hybrid import WEIGHT_NAMES, DeltaNet, hybrid_decoder


class DeltaNetByHead(DeltaNet):
    """Each key head's outputs lie together with those of the value heads that share it."""

    is_batch_invariant = True

    def add_projections(self, size: int, heads: int) -> None:
        self.in_proj_qkvz = Linear(size, sum(self.sizes) + self.sizes[2])
        self.in_proj_ba = Linear(size, 2 * heads)

    def projected(self, x: Tensor) -> Sequence[Tensor]:
        heads = self.sizes[0] // self.key_dim
        widths = [size // heads for size in (*self.sizes, self.sizes[2])]
        *qkv, gate = self.in_proj_qkvz(x).unflatten(1, (heads, -1)).split(widths, 2)
        beta, rate = self.in_proj_ba(x).unflatten(1, (heads, -1)).chunk(2, 2)
        joined = torch.cat([each.flatten(1) for each in qkv], 1)
        return joined, *(each.flatten(1) for each in (gate, beta, rate))


class Qwen3Next(ModelAdapter):
    weight_names = WEIGHT_NAMES

    def build(self, config: dict[str, Any]) -> Decoder:
        hf = Qwen3NextConfig.from_dict(config)
        return hybrid_decoder(hf, hf.tie_word_embeddings, delta=DeltaNetByHead)


QWEN3_NEXT = Qwen3Next()
