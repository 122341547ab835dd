"""Qwen3.5's language model puts gated delta nets between gated attention layers.

Its MLPs are either dense or mixtures of experts.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from areno.plugin import (
    SPARSE_WEIGHT_NAMES,
    Attention,
    Block,
    Cache,
    Decoder,
    DecoderConfig,
    DeltaMixer,
    Forest,
    GatedMLP,
    Group,
    Linear,
    Mixer,
    ModelAdapter,
    Place,
    RMSNorm,
    Rotary,
    SparseMLP,
    Vision,
    activate,
    require_silu,
    shrink,
    stretched,
)
from areno_models_qwen.sparse import experts_of

_DELTA, _SHARED = "model.layers.{}.linear_attn", "model.layers.{}.mlp.shared_expert"
WEIGHT_NAMES = {
    **SPARSE_WEIGHT_NAMES,
    "layers.{}.mixer": _DELTA,
    "layers.{}.mixer.project": tuple(
        f"{_DELTA}.in_proj_{part}" for part in ("qkv",) * 3 + tuple("zba")
    ),
    "layers.{}.mixer.conv": f"{_DELTA}.conv1d",
    "layers.{}.mlp.shared.gate_up": (f"{_SHARED}.gate_proj", f"{_SHARED}.up_proj"),
    "layers.{}.mlp.shared.down": f"{_SHARED}.down_proj",
    "layers.{}.mlp.gate": f"{_SHARED}_gate",
}


class DeltaNet(DeltaMixer, ABC):
    """A gated delta net, but for its input's projections."""

    def __init__(self, hf: Any) -> None:
        heads = hf.linear_num_value_heads
        dims = hf.linear_key_head_dim, hf.linear_value_head_dim
        super().__init__(hf.linear_num_key_heads, heads, *dims, hf.linear_conv_kernel_dim)
        self.add_projections(hf.hidden_size, heads)
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.norm = RMSNorm(self.value_dim, hf.rms_norm_eps)
        self.out_proj = Linear(self.sizes[2], hf.hidden_size)

    @abstractmethod
    def add_projections(self, size: int, heads: int) -> None: ...

    @abstractmethod
    def projected(self, x: Tensor) -> Sequence[Tensor]:
        """Returns q, k and v as one, the output gate, and each head's beta and decay input."""

    def split(self, tp: Group) -> None:
        super().split(tp)
        for each in self.children():
            if isinstance(each, Linear) and each is not self.out_proj:
                each.split_outputs(tp, *map(tp.cut, each.out_sizes))
        heads = tp.cut(len(self.A_log))
        for leaf in ("A_log", "dt_bias"):
            shrink(self, leaf, heads)
        self.norm.share_among(tp)
        self.out_proj.split_inputs(tp)

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        qkv, gate, beta, rate = self.projected(x)
        log_decay = -self.A_log.exp() * activate(rate + self.dt_bias, "softplus")
        mixed = self.mix(qkv, log_decay[..., None], activate(beta, "sigmoid"), forest, cache)
        return self.out_proj(self.norm(mixed).flatten(1) * activate(gate, "silu"))


class GatedDeltaNet(DeltaNet):
    is_batch_invariant = True

    def add_projections(self, size: int, heads: int) -> None:
        self.project = Linear(size, *self.sizes, self.sizes[2], heads, heads)

    def projected(self, x: Tensor) -> Sequence[Tensor]:
        return self.project(x).split([sum(self.sizes), *self.project.out_sizes[3:]], 1)


def hybrid_decoder(
    hf: Any, tied_head: bool, vision: Vision | None = None, delta: type[DeltaNet] = GatedDeltaNet
) -> Decoder:
    """Builds Qwen3.5's decoder from `hf`, the `transformers` config of the text model."""
    require_silu(hf.hidden_act)
    rope, context_len = stretched(hf.rope_parameters, hf.max_position_embeddings)
    rotary = Rotary(hf.head_dim, {"mrope_section": (11, 11, 10)} | rope)
    size = hf.hidden_size
    config = DecoderConfig(
        hf.vocab_size, size, hf.rms_norm_eps, context_len, tied_head, norm_offset=1
    )

    def mixer(kind: str) -> Mixer:
        if kind == "linear_attention":
            return delta(hf)
        heads, bias = (hf.num_attention_heads, hf.num_key_value_heads), hf.attention_bias
        return Attention(
            size,
            *heads,
            hf.head_dim,
            rotary,
            qkv_bias=bias,
            out_bias=bias,
            qk_norm=config.norm,
            gated=True,
        )

    def mlp(layer: int) -> nn.Module:
        if not (routed := experts_of(hf, layer)):
            return GatedMLP(size, hf.intermediate_size)
        shared = GatedMLP(size, hf.shared_expert_intermediate_size)
        return SparseMLP(routed, shared, Linear(size, 1))

    blocks = (Block(config, mixer(kind), mlp(n)) for n, kind in enumerate(hf.layer_types))
    return Decoder(config, blocks, vision)


class Qwen3_5(ModelAdapter):
    weight_names = WEIGHT_NAMES

    def build(self, config: dict[str, Any]) -> Decoder:
        hf = AutoConfig.for_model(**config).get_text_config()
        return hybrid_decoder(hf, hf.tie_word_embeddings)

    def locate(self, stored_name: str) -> Place:
        return super().locate(stored_name.replace("model.language_model.", "model."))


QWEN3_5 = Qwen3_5()
