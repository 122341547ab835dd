"""What a model family provides: how to build it, and what checkpoints call its weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from areno.errors import ArenoError
from areno.nn.attention import Attention
from areno.nn.decoder import Block, Decoder, DecoderConfig
from areno.nn.layers import GatedMLP
from areno.nn.rope import Rotary


class ModelAdapter(ABC):
    # Our module -> the checkpoint's module, or one for each part of a fused `Linear`.
    # `{}` stands for a layer's index. The table serves loading and export alike.
    weight_names: ClassVar[Mapping[str, str | tuple[str, ...]]]

    # For `register_adapter`. A plugin's hook names its architectures itself.
    architectures: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def build(self, config: dict[str, Any]) -> Decoder:
        """The model for a checkpoint's `config.json`, with empty weights."""


DENSE_WEIGHT_NAMES: Mapping[str, str | tuple[str, ...]] = {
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


def dense_decoder(
    hf: Any,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
) -> Decoder:
    """Full attention and SwiGLU in every layer, sized by a `transformers` config object."""
    if hf.hidden_act not in ("silu", "swish"):
        raise ArenoError(f"hidden_act '{hf.hidden_act}' is not supported; only silu is.")
    if others := set(getattr(hf, "layer_types", None) or ()) - {"full_attention"}:
        raise ArenoError(f"Layers of type {', '.join(sorted(others))} are not supported.")

    heads, head_dim = hf.num_attention_heads, getattr(hf, "head_dim", None)
    head_dim = head_dim or hf.hidden_size // heads
    if heads % hf.num_key_value_heads or head_dim % 2:
        raise ArenoError("num_key_value_heads must divide the heads, and head_dim must be even.")

    rope, context_len = dict(hf.rope_parameters), hf.max_position_embeddings
    if rope.get("rope_type") == "yarn":
        # Model cards say to turn YaRN on and leave max_position_embeddings as it was.
        original = rope["original_max_position_embeddings"]
        rope["factor"] = rope.get("factor") or context_len / original
        context_len = max(context_len, int(original * rope["factor"]))
    rotary = Rotary(head_dim, rope)

    config = DecoderConfig(
        hf.vocab_size, hf.hidden_size, hf.rms_norm_eps, context_len, hf.tie_word_embeddings
    )

    def block() -> Block:
        attention = Attention(
            hf.hidden_size,
            heads,
            hf.num_key_value_heads,
            head_dim,
            rotary,
            qkv_bias=qkv_bias,
            out_bias=out_bias,
            qk_norm_eps=hf.rms_norm_eps if qk_norm else None,
        )
        return Block(config, attention, GatedMLP(hf.hidden_size, hf.intermediate_size, mlp_bias))

    return Decoder(config, (block() for _ in range(hf.num_hidden_layers)))
