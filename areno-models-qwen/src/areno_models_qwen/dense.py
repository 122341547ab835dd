"""Qwen2 adds a bias to queries, keys and values. Qwen3 normalises queries and keys instead."""

from typing import Any

from transformers import Qwen2Config, Qwen3Config

from areno.plugin import DENSE_WEIGHT_NAMES, Decoder, ModelAdapter, dense_decoder


class Qwen2(ModelAdapter):
    weight_names = DENSE_WEIGHT_NAMES

    def build(self, config: dict[str, Any]) -> Decoder:
        return dense_decoder(Qwen2Config.from_dict(config), qkv_bias=True)


class Qwen3(ModelAdapter):
    weight_names = DENSE_WEIGHT_NAMES

    def build(self, config: dict[str, Any]) -> Decoder:
        hf = Qwen3Config.from_dict(config)
        bias = hf.attention_bias
        return dense_decoder(hf, qkv_bias=bias, out_bias=bias, qk_norm=True)


QWEN2, QWEN3 = Qwen2(), Qwen3()
