"""Llama is the shared dense decoder, with biases where its config asks for them."""

from typing import Any

from transformers import LlamaConfig

from areno.plugin import DENSE_WEIGHT_NAMES, Decoder, ModelAdapter, dense_decoder


class Llama(ModelAdapter):
    weight_names = DENSE_WEIGHT_NAMES

    def build(self, config: dict[str, Any]) -> Decoder:
        hf = LlamaConfig.from_dict(config)
        bias = hf.attention_bias
        return dense_decoder(hf, qkv_bias=bias, out_bias=bias, mlp_bias=hf.mlp_bias)


LLAMA = Llama()
