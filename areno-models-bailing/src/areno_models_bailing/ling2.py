"""Builds Ling 2.0, which `transformers` lacks.

It follows the publisher's modeling_bailing_moe_v2.py.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import nn

from areno.plugin import (
    Attention,
    Block,
    Decoder,
    DecoderConfig,
    Experts,
    GatedMLP,
    Mixer,
    ModelAdapter,
    Rotary,
    SparseMLP,
    require_silu,
    stretched,
)
from areno_models_deepseek.experts import WEIGHT_NAMES, GroupedRouter

_ATTENTION = "model.layers.{}.attention"


class Ling2(ModelAdapter):
    weight_names = {
        **WEIGHT_NAMES,
        "embedding": "model.word_embeddings",
        "layers.{}.mixer.qkv": (f"{_ATTENTION}.query_key_value",) * 3,
        "layers.{}.mixer.q_norm": f"{_ATTENTION}.query_layernorm",
        "layers.{}.mixer.k_norm": f"{_ATTENTION}.key_layernorm",
        "layers.{}.mixer.out": f"{_ATTENTION}.dense",
    }

    def build(self, config: dict[str, Any]) -> Decoder:
        """Builds the model, assuming only the defaults that the publisher's model file states."""
        hf = SimpleNamespace(**config)
        require_silu(hf.hidden_act)
        scaling, size = config.get("rope_scaling") or {}, hf.hidden_size
        settings = {
            "rope_type": scaling.get("type", "default"),
            "rope_theta": hf.rope_theta,
        } | scaling
        settings["partial_rotary_factor"] = config.get("partial_rotary_factor", 1)
        hf.rope_parameters, context_len = stretched(settings, hf.max_position_embeddings)
        hf.head_dim = config.get("head_dim") or size // hf.num_attention_heads
        shape = DecoderConfig(
            hf.vocab_size, size, hf.rms_norm_eps, context_len, hf.tie_word_embeddings
        )

        def mlp(layer: int) -> nn.Module:
            if layer < hf.first_k_dense_replace:
                return GatedMLP(size, hf.intermediate_size)
            counts = hf.num_experts, hf.num_experts_per_tok, hf.n_group, hf.topk_group
            router = GroupedRouter(size, *counts, self.renormalises(hf), hf.routed_scaling_factor)
            inner, shared = hf.moe_intermediate_size, hf.num_shared_experts
            each = config.get("moe_shared_expert_intermediate_size") or inner
            return SparseMLP(
                Experts(router, inner), GatedMLP(size, each * shared) if shared else None
            )

        mixers = enumerate(self.mixers(hf, shape, Rotary(hf.head_dim, hf.rope_parameters)))
        return Decoder(shape, (Block(shape, mixer, mlp(layer)) for layer, mixer in mixers))

    def renormalises(self, hf: Any) -> bool:
        return hf.num_experts_per_tok > 1

    def mixers(self, hf: Any, shape: DecoderConfig, rotary: Rotary) -> Iterator[Mixer]:
        for _ in range(hf.num_hidden_layers):
            yield Attention(
                *(hf.hidden_size, hf.num_attention_heads, hf.num_key_value_heads, hf.head_dim),
                rotary,
                qkv_bias=hf.use_qkv_bias,
                out_bias=hf.use_bias,
                qk_norm=shape.norm if hf.use_qk_norm else nn.Identity,
            )


LING2 = Ling2()
