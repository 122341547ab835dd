"""This module builds Ling 2.0, which `transformers` lacks.

It follows the publisher's modeling_bailing_moe_v2.py.
"""

from types import SimpleNamespace
from typing import Any

from torch import nn

from areno.plugin import (
    ArenoError,
    Attention,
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
from areno_models_bailing.experts import WEIGHT_NAMES, GroupedRouter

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
        rope, context_len = stretched(settings, hf.max_position_embeddings)
        head_dim = config.get("head_dim") or size // hf.num_attention_heads
        shape = DecoderConfig(
            hf.vocab_size, size, hf.rms_norm_eps, context_len, hf.tie_word_embeddings
        )
        rotary = Rotary(head_dim, rope)

        def mlp(layer: int) -> nn.Module:
            if layer < hf.first_k_dense_replace:
                return GatedMLP(size, hf.intermediate_size)
            counts = hf.num_experts, hf.num_experts_per_tok, hf.n_group, hf.topk_group
            router = GroupedRouter(
                size, *counts, hf.num_experts_per_tok > 1, hf.routed_scaling_factor
            )
            inner, shared = hf.moe_intermediate_size, hf.num_shared_experts
            return SparseMLP(
                Experts(router, inner), GatedMLP(size, inner * shared) if shared else None
            )

        def block(layer: int) -> Block:
            attention = Attention(
                size,
                hf.num_attention_heads,
                hf.num_key_value_heads,
                head_dim,
                rotary,
                qkv_bias=hf.use_qkv_bias,
                out_bias=hf.use_bias,
                qk_norm=shape.norm if hf.use_qk_norm else nn.Identity,
            )
            return Block(shape, attention, mlp(layer))

        return Decoder(shape, map(block, range(hf.num_hidden_layers)))


class Lightning(ModelAdapter):
    """`Lightning` refuses checkpoints with lightning attention, and says why."""

    def build(self, config: dict[str, Any]) -> Decoder:
        raise ArenoError(
            f"{config['architectures'][0]} (lightning attention, as in Ling 2.5) is not supported: "
            "accounts of its decay rates disagree, and a wrong one would train in silence. Use "
            "Ling 2.0 or 3.0."
        )


LING2, LIGHTNING = Ling2(), Lightning()
