"""Builds the usual dense decoder, from which most families differ in a few places."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from areno.plugin import ArenoError, DecoderConfig, GatedMLP, WeightNames
from areno_models_common.attention import Attention
from areno_models_common.decoder import Block, Decoder
from areno_models_common.rope import Rotary

DENSE_WEIGHT_NAMES: WeightNames = {
    "embedding": "model.embed_tokens",
    "layers.{}.mixer_norm": "model.layers.{}.input_layernorm",
    "layers.{}.mixer.qkv": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
    "layers.{}.mixer.q_norm": "model.layers.{}.self_attn.q_norm",
    "layers.{}.mixer.k_norm": "model.layers.{}.self_attn.k_norm",
    "layers.{}.mixer.out": "model.layers.{}.self_attn.o_proj",
    "layers.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
    "layers.{}.mlp.gate_up": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
    "layers.{}.mlp.down": "model.layers.{}.mlp.down_proj",
    "norm": "model.norm",
    "head": "lm_head",
    "score": "score",
}


SPARSE_WEIGHT_NAMES = {
    **DENSE_WEIGHT_NAMES,
    "layers.{}.mlp.routed": "model.layers.{}.mlp.experts",
    "layers.{}.mlp.routed.router": "model.layers.{}.mlp.gate",
}


def stretched(settings: Mapping[str, Any], context_len: int) -> tuple[dict[str, Any], int]:
    """Returns the RoPE `settings` and `context_len`, with any YaRN scaling applied to both."""
    rope = dict(settings)
    if rope.get("rope_type") == "yarn":
        # Model cards say to turn YaRN on and leave max_position_embeddings as it was.
        original = rope["original_max_position_embeddings"]
        rope["factor"] = rope.get("factor") or context_len / original
        context_len = max(context_len, int(original * rope["factor"]))
    return rope, context_len


def require_silu(hidden_act: str) -> None:
    if hidden_act not in ("silu", "swish"):
        raise ArenoError(f"hidden_act '{hidden_act}' is not supported; only silu is.")


def dense_decoder(
    hf: Any,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    other_mlp: Callable[[int], nn.Module | None] = lambda layer: None,
    assemble: Callable[[DecoderConfig, Iterable[Block]], Decoder] = Decoder,
) -> Decoder:
    """Builds a decoder from the `transformers` config `hf`, whose `layer_types` say which layers
    have a sliding window. A layer's MLP is SwiGLU, unless `other_mlp(layer)` returns another."""
    require_silu(hf.hidden_act)
    kinds = getattr(hf, "layer_types", None) or ["full_attention"] * hf.num_hidden_layers
    windows = {"full_attention": None, "sliding_attention": getattr(hf, "sliding_window", None)}
    if "sliding_attention" in kinds and not windows["sliding_attention"]:
        raise ArenoError("It has sliding_attention layers, and no sliding_window in use.")
    if others := set(kinds) - set(windows):
        raise ArenoError(f"Layers of type {', '.join(sorted(others))} are not supported.")

    heads, head_dim = hf.num_attention_heads, getattr(hf, "head_dim", None)
    head_dim = head_dim or hf.hidden_size // heads
    if heads % hf.num_key_value_heads or head_dim % 2:
        raise ArenoError("num_key_value_heads must divide the heads, and head_dim must be even.")

    rope, context_len = stretched(hf.rope_parameters, hf.max_position_embeddings)
    rotary = Rotary(head_dim, rope)

    config = DecoderConfig(
        hf.vocab_size, hf.hidden_size, hf.rms_norm_eps, context_len, hf.tie_word_embeddings
    )

    def block(layer: int) -> Block:
        attention = Attention(
            hf.hidden_size,
            heads,
            hf.num_key_value_heads,
            head_dim,
            rotary,
            qkv_bias=qkv_bias,
            out_bias=out_bias,
            qk_norm=config.norm if qk_norm else nn.Identity,
            window=windows[kinds[layer]],
        )
        mlp = other_mlp(layer) or GatedMLP(hf.hidden_size, hf.intermediate_size, mlp_bias)
        return Block(config, attention, mlp)

    return assemble(config, map(block, range(hf.num_hidden_layers)))
