"""SmolLM3: a dense decoder, in which every few layers use no positions."""

from transformers import SmolLM3Config

from areno.plugin import DENSE_WEIGHT_NAMES, ModelAdapter, dense_decoder


class SmolLM3(ModelAdapter):
    weight_names = DENSE_WEIGHT_NAMES

    def build(self, config):
        hf = SmolLM3Config.from_dict(config)
        bias = hf.attention_bias
        model = dense_decoder(hf, qkv_bias=bias, out_bias=bias, mlp_bias=hf.mlp_bias)
        for block, uses_rope in zip(model.layers, hf.no_rope_layers, strict=False):
            if not uses_rope:
                block.mixer.rotary = lambda x, forest: x
        return model


SMOLLM3 = SmolLM3()
