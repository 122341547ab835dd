"""DeepSeek-V3 has latent attention in every layer, and experts in all but the first few."""

from typing import Any

from torch import nn
from transformers import DeepseekV3Config

from areno.plugin import (
    Block,
    Decoder,
    DecoderConfig,
    Experts,
    GatedMLP,
    ModelAdapter,
    Rotary,
    SparseMLP,
    require_silu,
    stretched,
)
from areno_models_deepseek.attention import LatentAttention
from areno_models_deepseek.experts import ROUTER_BIAS_NAME, WEIGHT_NAMES, GroupedRouter


class DeepseekV3(ModelAdapter):
    weight_names = {
        **WEIGHT_NAMES,
        **ROUTER_BIAS_NAME,
        "layers.{}.mixer": "model.layers.{}.self_attn",
    }

    def build(self, config: dict[str, Any]) -> Decoder:
        hf: Any = DeepseekV3Config.from_dict(config)
        require_silu(hf.hidden_act)
        rope, context_len = stretched(hf.rope_parameters, hf.max_position_embeddings)
        rotary, size = Rotary(hf.qk_rope_head_dim, rope), hf.hidden_size
        shape = DecoderConfig(
            hf.vocab_size, size, hf.rms_norm_eps, context_len, hf.tie_word_embeddings
        )

        def mlp(layer: int) -> nn.Module:
            if layer < hf.first_k_dense_replace:
                return GatedMLP(size, hf.intermediate_size)
            counts = hf.n_routed_experts, hf.num_experts_per_tok, hf.n_group, hf.topk_group
            router = GroupedRouter(size, *counts, hf.norm_topk_prob, hf.routed_scaling_factor)
            inner = hf.moe_intermediate_size
            return SparseMLP(Experts(router, inner), GatedMLP(size, inner * hf.n_shared_experts))

        layers = range(hf.num_hidden_layers)
        return Decoder(
            shape, (Block(shape, LatentAttention(hf, rotary, rope), mlp(n)) for n in layers)
        )


DEEPSEEK_V3 = DeepseekV3()
