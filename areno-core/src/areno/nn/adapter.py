"""What a model family provides: how to build it, and what checkpoints call its weights."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from areno.base.errors import ArenoError
from areno.chat.images import ImageReader
from areno.nn.attention import Attention
from areno.nn.decoder import Block, Decoder, DecoderConfig
from areno.nn.layers import GatedMLP
from areno.nn.rope import Rotary

WeightNames = Mapping[str, str | tuple[str, ...]]
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


@dataclass(frozen=True)
class Place:
    """A stored tensor is the table's `name`, or its entry `index`, or an equal `part` of that."""

    name: str
    index: int | None = None
    part: int | None = None


class ModelAdapter(ABC):
    # Our module -> the checkpoint's module, or one for each part of a fused `Linear`.
    # A name given again means the next rows of the same tensor. `{}` stands for a layer's index.
    # An entry also covers whatever lies below it. The table serves loading and export alike.
    weight_names: WeightNames

    # For `register_adapter`. A plugin's hook names its architectures itself.
    architectures: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def build(self, config: dict[str, Any]) -> Decoder:
        """The model for a checkpoint's `config.json`, with empty weights."""

    def locate(self, stored_name: str) -> Place:
        """Where a stored tensor belongs, if checkpoints have other spellings than the table's."""
        if not (expert := _ONE_EXPERT.fullmatch(stored_name)):
            return Place(stored_name)
        stem, index, kind = expert.groups()
        if kind == "down":
            return Place(f"{stem}.down_proj", int(index))
        return Place(f"{stem}.gate_up_proj", int(index), part=int(kind == "up"))

    def image_reader(self, config: dict[str, Any], folder: Path) -> ImageReader | None:
        """None if the model takes no images."""
        return None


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


def renamed(table: WeightNames, old: str, new: str) -> WeightNames:
    """The table, with a part of the checkpoint's names spelt otherwise."""
    return {
        path: names.replace(old, new, 1)
        if isinstance(names, str)
        else tuple(n.replace(old, new, 1) for n in names)
        for path, names in table.items()
    }


def stretched(settings: Mapping[str, Any], context_len: int) -> tuple[dict[str, Any], int]:
    """A config's RoPE settings and its context length, with any YaRN worked into both."""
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
) -> Decoder:
    """Full attention and, by default, SwiGLU in every layer. `hf` is `transformers`' config."""
    require_silu(hf.hidden_act)
    if others := set(getattr(hf, "layer_types", None) or ()) - {"full_attention"}:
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
        )
        mlp = other_mlp(layer) or GatedMLP(hf.hidden_size, hf.intermediate_size, mlp_bias)
        return Block(config, attention, mlp)

    return Decoder(config, map(block, range(hf.num_hidden_layers)))
