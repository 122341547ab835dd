"""Ling 3.0 puts Kimi delta attention layers between multi-head latent attention layers."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BailingHybridConfig

from areno.plugin import (
    Block,
    Cache,
    Decoder,
    DecoderConfig,
    DeltaMixer,
    Experts,
    Forest,
    GatedMLP,
    Group,
    Linear,
    ModelAdapter,
    Place,
    RMSNorm,
    Rotary,
    SparseMLP,
    activate,
    require_silu,
    shrink,
    stretched,
)
from areno_models_deepseek.attention import LatentAttention
from areno_models_deepseek.experts import ROUTER_BIAS_NAME, WEIGHT_NAMES, GroupedRouter

_MIXER = "model.layers.{}.self_attn"
# This table maps the published checkpoints' names to the names of `transformers`' modules.
_SPELLINGS = {
    r"\.word_embeddings\.": ".embed_tokens.",
    r"\.attention\.": ".self_attn.",
    r"self_attn\.(f_proj|dt_bias|A_log)": r"self_attn.forget_gate.\1",
    r"self_attn\.dense\.": "self_attn.o_proj.",
    r"\.expert_bias": ".e_score_correction_bias",
}
_CONVOLUTION = re.compile(r"(.*\.)([qkv])_(conv1d\.weight)")


class KimiDelta(DeltaMixer):
    """`KimiDelta` is Kimi delta attention: the gated delta rule with a decay for each channel."""

    is_batch_invariant = True

    def __init__(self, hf: Any) -> None:
        heads, dim = hf.linear_num_heads, hf.linear_head_dim
        super().__init__(heads, heads, dim, dim, hf.linear_conv_kernel_dim)
        # The fused outputs are q, k, v, the decay's input, the output gate, and each head's beta.
        self.project = Linear(hf.hidden_size, *[heads * dim] * 5, heads)
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads * dim))
        self.o_norm = RMSNorm(dim, hf.rms_norm_eps)
        self.o_proj = Linear(heads * dim, hf.hidden_size)
        self._floor = hf.kda_lower_bound if hf.kda_safe_gate else None

    def split(self, tp: Group) -> None:
        super().split(tp)
        self.project.split_outputs(tp, *map(tp.cut, self.project.out_sizes))
        shrink(self, "A_log", tp.cut(len(self.A_log)))
        shrink(self, "dt_bias", tp.cut(len(self.dt_bias)))
        self.o_norm.share_among(tp)
        self.o_proj.split_inputs(tp)

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        qkv, rate, gate, beta = self.project(x).split(
            [sum(self.sizes), *self.project.out_sizes[3:]], 1
        )
        rate = (rate + self.dt_bias).unflatten(1, (-1, self.key_dim))
        gain = self.A_log.exp()[:, None]
        log_decay = (
            -gain * activate(rate, "softplus")
            if self._floor is None
            else self._floor * activate(gain * rate, "sigmoid")
        )
        mixed = self.mix(qkv, log_decay, activate(beta, "sigmoid"), forest, cache)
        return self.o_proj(self.o_norm(mixed).flatten(1) * activate(gate, "sigmoid"))


class GatedLatentAttention(LatentAttention):
    """Ling 3.0 gives each head's output a sigmoid gate."""

    is_batch_invariant = True

    def __init__(self, hf: Any, rotary: Rotary, rope: Mapping[str, Any]) -> None:
        super().__init__(hf, rotary, rope)
        self.g_proj = Linear(hf.hidden_size, hf.num_attention_heads)

    def split(self, tp: Group) -> None:
        super().split(tp)
        self.g_proj.split_outputs(tp, tp.cut(len(self.g_proj.weight)))

    def heads(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        return super().heads(x, forest, cache) * activate(self.g_proj(x), "sigmoid")[..., None]


def _clamped_swiglu(limit: float, x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return activate(gate, "silu").clamp(max=limit) * value.clamp(-limit, limit)


def _gate_with(limit: float) -> dict[str, Any]:
    """Returns the keyword arguments that make a `GatedMLP` or `Experts` clamp SwiGLU at `limit`.

    A limit of 0 means no clamp.
    """
    return {"gate": partial(_clamped_swiglu, limit)} if limit else {}


class Ling3(ModelAdapter):
    weight_names = {
        **WEIGHT_NAMES,
        "layers.{}.mixer": _MIXER,
        "layers.{}.mixer.project": tuple(
            f"{_MIXER}.{p}_proj" for p in ("q", "k", "v", "forget_gate.f", "g", "b")
        ),
        "layers.{}.mixer.conv": f"{_MIXER}.conv1d",
        "layers.{}.mixer.A_log": f"{_MIXER}.forget_gate.A_log",
        "layers.{}.mixer.dt_bias": f"{_MIXER}.forget_gate.dt_bias",
        **ROUTER_BIAS_NAME,
    }

    def build(self, config: dict[str, Any]) -> Decoder:
        hf: Any = BailingHybridConfig.from_dict(config)
        require_silu(hf.hidden_act)
        rope, context_len = stretched(hf.rope_parameters, hf.max_position_embeddings)
        rotary = Rotary(hf.qk_rope_head_dim, rope | {"partial_rotary_factor": 1})
        size = hf.hidden_size
        shape = DecoderConfig(
            hf.vocab_size, size, hf.rms_norm_eps, context_len, hf.tie_word_embeddings
        )

        def mlp(layer: int) -> nn.Module:
            if hf.mlp_layer_types[layer] == "dense":
                return GatedMLP(size, hf.intermediate_size)
            counts = hf.num_local_experts, hf.num_experts_per_tok, hf.n_group, hf.topk_group
            router = GroupedRouter(size, *counts, hf.norm_topk_prob, hf.routed_scaling_factor)
            inner, limit = hf.moe_intermediate_size, hf.swiglu_limits_shared[layer]
            shared = GatedMLP(size, inner * hf.n_shared_experts, **_gate_with(limit))
            return SparseMLP(Experts(router, inner, **_gate_with(hf.swiglu_limits[layer])), shared)

        def block(layer: int, kind: str) -> Block:
            mixer = (
                GatedLatentAttention(hf, rotary, rope)
                if kind == "full_attention"
                else KimiDelta(hf)
            )
            return Block(shape, mixer, mlp(layer))

        return Decoder(shape, (block(*each) for each in enumerate(hf.layer_types)))

    def locate(self, stored_name: str) -> Place:
        for pattern, spelling in _SPELLINGS.items():
            stored_name = re.sub(pattern, spelling, stored_name)
        if part := _CONVOLUTION.fullmatch(stored_name):
            return Place(part[1] + part[3], part="qkv".index(part[2]))
        return super().locate(stored_name)


LING3 = Ling3()
