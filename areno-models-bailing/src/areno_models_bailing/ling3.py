"""Ling 3.0 puts Kimi delta attention layers between multi-head latent attention layers."""

import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BailingHybridConfig

from areno.plugin import (
    ArenoError,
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
    Mixer,
    ModelAdapter,
    Place,
    RMSNorm,
    Rotary,
    SparseMLP,
    attend,
    require_silu,
    shrink,
    stretched,
)
from areno_models_bailing.experts import WEIGHT_NAMES, GroupedRouter, gate_with

_MIXER = "model.layers.{}.self_attn"
_LATENT_EPS = 1e-6  # the latent norms use this epsilon, whatever the config says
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
            -gain * F.softplus(rate)
            if self._floor is None
            else self._floor * (gain * rate).sigmoid()
        )
        mixed = self.mix(qkv, log_decay, beta.sigmoid(), forest, cache)
        return self.o_proj(self.o_norm(mixed).flatten(1) * gate.sigmoid())


class LatentAttention(Mixer):
    """`LatentAttention` is multi-head latent attention (MLA).

    The cache holds each head's keys and values, expanded from the latent.
    """

    can_replay = True

    def __init__(self, hf: Any, rotary: Rotary, scale: float) -> None:
        super().__init__()
        size, heads, bias = hf.hidden_size, hf.num_attention_heads, hf.attention_bias
        self._plain = hf.qk_nope_head_dim
        self._turned = hf.qk_rope_head_dim
        self._value = hf.v_head_dim
        self._key, self._rotary, self._scale = self._plain + self._turned, rotary, scale
        if self._value > self._key:
            raise ArenoError("v_head_dim cannot be more than the keys' size.")
        self._is_low_rank = hf.q_lora_rank is not None
        if self._is_low_rank:
            self.q_a_proj = Linear(size, hf.q_lora_rank, bias=bias)
            self.q_a_layernorm = RMSNorm(hf.q_lora_rank, _LATENT_EPS)
        self.add_module(self._query_name, Linear(hf.q_lora_rank or size, heads * self._key))
        self.kv_a_proj_with_mqa = Linear(size, hf.kv_lora_rank + self._turned, bias=bias)
        self.kv_a_layernorm = RMSNorm(hf.kv_lora_rank, _LATENT_EPS)
        self.kv_b_proj = Linear(hf.kv_lora_rank, heads * (self._plain + self._value))
        self.g_proj, self.o_proj = Linear(size, heads), Linear(heads * self._value, size, bias=bias)
        self.cached_shapes = ((heads, self._key),) * 2

    @property
    def _query_name(self) -> str:
        return "q_b_proj" if self._is_low_rank else "q_proj"

    def can_split(self, ranks: int) -> bool:
        return not len(self.g_proj.weight) % ranks

    def split(self, tp: Group) -> None:
        for projection in (getattr(self, self._query_name), self.kv_b_proj, self.g_proj):
            projection.split_outputs(tp, tp.cut(len(projection.weight)))
        self.o_proj.split_inputs(tp)
        self.cached_shapes = ((len(self.g_proj.weight), self._key),) * 2

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        q = getattr(self, self._query_name)(
            self.q_a_layernorm(self.q_a_proj(x)) if self._is_low_rank else x
        )
        q_plain, q_turned = q.unflatten(1, (-1, self._key)).split([self._plain, self._turned], 2)
        latent, k_turned = self.kv_a_proj_with_mqa(x).tensor_split([-self._turned], 1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latent)).view(*q_plain.shape[:2], -1)
        k_plain, v = expanded.split([self._plain, self._value], 2)
        k_turned = self._turn(self.kv_b_proj.tp.fan_out(k_turned)[:, None], forest)

        q = torch.cat([q_plain, self._turn(q_turned, forest)], 2)
        k = torch.cat([k_plain, k_turned.expand_as(q_turned)], 2)
        v = F.pad(v, (0, self._key - self._value))  # the op needs values as wide as the keys
        if cache is not None:
            k, v = cache.write(self, forest, k, v)
        mixed = attend(q, k, v, forest, self._scale)[..., : self._value]
        return self.o_proj((mixed * self.g_proj(x).sigmoid()[..., None]).flatten(1))

    def _turn(self, x: Tensor, forest: Forest) -> Tensor:
        """Applies RoPE to `x`, whose rotary pairs are neighbouring channels.

        The channels are first reordered into two halves, as `Rotary` expects. Reordering queries
        and keys alike changes no score.
        """
        return self._rotary(torch.cat([x[..., ::2], x[..., 1::2]], 2), forest)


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
        "layers.{}.mlp.routed.router.expert_bias": (
            "model.layers.{}.mlp.gate.e_score_correction_bias"
        ),
    }

    def build(self, config: dict[str, Any]) -> Decoder:
        hf: Any = BailingHybridConfig.from_dict(config)
        require_silu(hf.hidden_act)
        rope, context_len = stretched(hf.rope_parameters, hf.max_position_embeddings)
        rotary = Rotary(hf.qk_rope_head_dim, rope | {"partial_rotary_factor": 1})
        sharpening = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(
            max(rope.get("factor", 1), 1)
        )
        scale = sharpening**2 * (hf.qk_nope_head_dim + hf.qk_rope_head_dim) ** -0.5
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
            shared = GatedMLP(size, inner * hf.n_shared_experts, **gate_with(limit))
            return SparseMLP(Experts(router, inner, **gate_with(hf.swiglu_limits[layer])), shared)

        def block(layer: int, kind: str) -> Block:
            mixer = (
                LatentAttention(hf, rotary, scale) if kind == "full_attention" else KimiDelta(hf)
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
