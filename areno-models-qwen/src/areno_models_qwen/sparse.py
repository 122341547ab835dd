"""Qwen3-MoE is Qwen3 with experts in place of most MLPs."""

from typing import Any

from transformers import Qwen3MoeConfig

from areno.plugin import (
    SPARSE_WEIGHT_NAMES,
    Decoder,
    Experts,
    ModelAdapter,
    Router,
    SparseMLP,
    dense_decoder,
)


class Qwen3Moe(ModelAdapter):
    weight_names = SPARSE_WEIGHT_NAMES

    def build(self, config: dict[str, Any]) -> Decoder:
        hf: Any = Qwen3MoeConfig.from_dict(config)
        if hf.use_sliding_window:
            hf.layer_types = ["sliding_attention"] * hf.num_hidden_layers

        def experts(layer: int) -> SparseMLP | None:
            if layer in (hf.mlp_only_layers or ()) or (layer + 1) % hf.decoder_sparse_step:
                return None
            router = Router(
                hf.hidden_size, hf.num_experts, hf.num_experts_per_tok, hf.norm_topk_prob
            )
            return SparseMLP(Experts(router, hf.moe_intermediate_size))

        bias = hf.attention_bias
        return dense_decoder(hf, qkv_bias=bias, out_bias=bias, qk_norm=True, other_mlp=experts)


QWEN3_MOE = Qwen3Moe()
