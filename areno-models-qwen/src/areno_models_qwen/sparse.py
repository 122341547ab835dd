"""Qwen3-MoE is Qwen3 with experts in place of most MLPs."""

from functools import partial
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


def experts_of(hf: Any, layer: int) -> Experts | None:
    """Returns a layer's routed experts, or None if it is dense. Later configs have fewer keys."""
    is_dense = layer in (getattr(hf, "mlp_only_layers", None) or ())
    is_dense |= bool((layer + 1) % getattr(hf, "decoder_sparse_step", 1))
    if is_dense or not getattr(hf, "num_experts", None):
        return None
    renormalises = hf.norm_topk_prob if hasattr(type(hf), "norm_topk_prob") else True
    router = Router(hf.hidden_size, hf.num_experts, hf.num_experts_per_tok, renormalises)
    return Experts(router, hf.moe_intermediate_size)


def sparse_mlp(hf: Any, layer: int) -> SparseMLP | None:
    return SparseMLP(routed) if (routed := experts_of(hf, layer)) else None


class Qwen3Moe(ModelAdapter):
    weight_names = SPARSE_WEIGHT_NAMES

    def build(self, config: dict[str, Any]) -> Decoder:
        hf: Any = Qwen3MoeConfig.from_dict(config)
        if hf.use_sliding_window:
            hf.layer_types = ["sliding_attention"] * hf.num_hidden_layers
        bias, experts = hf.attention_bias, partial(sparse_mlp, hf)
        return dense_decoder(hf, qkv_bias=bias, out_bias=bias, qk_norm=True, other_mlp=experts)


QWEN3_MOE = Qwen3Moe()
