"""Ring-linear 2.0 and Ling 2.5 are Ling 2.0 with lightning attention in most layers.

`transformers` lacks both. They follow vLLM's and SGLang's accounts of them.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from areno.plugin import (
    ArenoError,
    Cache,
    DecoderConfig,
    Forest,
    Group,
    Linear,
    LinearAttention,
    Mixer,
    RMSNorm,
    Rotary,
    activate,
    shrink,
)
from areno_models_bailing.ling2 import Ling2
from areno_models_deepseek.attention import LatentAttention

_ATTENTION = "model.layers.{}.attention"


def alibi_slopes(heads: int) -> list[float]:
    """Returns each head's slope in ALiBi (Press et al., 2022)."""
    power = 1 << int(math.log2(heads))
    finer = [2 ** (-4 * step / power) for step in range(1, 2 * power + 1)]
    return finer[1::2] + finer[::2][: heads - power]


class LightningAttention(LinearAttention):
    """Each head forgets at a fixed rate, which falls with the layer's depth."""

    is_batch_invariant = True

    def __init__(self, hf: Any, layer: int, shape: DecoderConfig, rotary: Rotary) -> None:
        heads, dim = hf.num_attention_heads, hf.head_dim
        super().__init__(heads, dim, dim)
        size, inner, bias = hf.hidden_size, heads * dim, hf.use_bias
        self.qkv = Linear(size, inner, inner, inner, bias=bias or hf.use_qkv_bias)
        self.q_norm, self.k_norm = (
            shape.norm(dim) if hf.use_qk_norm else nn.Identity() for _ in "qk"
        )
        self.g_proj, self.out = Linear(size, inner), Linear(inner, size, bias=bias)
        self.g_norm = nn.Module()
        self.g_norm.weight = nn.Parameter(torch.empty(inner))
        self._groups = getattr(hf, "group_norm_size", 1)  # it counts groups, despite its name
        self._group_norm = RMSNorm(inner // self._groups, hf.rms_norm_eps, weighted=False)
        self._dim, self._rotary = dim, rotary if getattr(hf, "linear_rope", True) else None
        self._has_silu = getattr(hf, "use_linear_silu", getattr(hf, "linear_silu", False))
        depth = 1 - layer / max(hf.num_hidden_layers - 1, 1) + 1e-5
        self._log_decays = torch.tensor([-depth * s for s in alibi_slopes(heads)], device="cpu")

    def can_split(self, ranks: int) -> bool:
        return super().can_split(ranks) and not self._groups % ranks

    def split(self, tp: Group) -> None:
        super().split(tp)
        own = tp.cut(len(self.g_proj.weight))
        self.qkv.split_outputs(tp, own, own, own)
        self.g_proj.split_outputs(tp, own)
        self.out.split_inputs(tp)
        shrink(self.g_norm, "weight", own)
        for norm in (self.q_norm, self.k_norm):
            if isinstance(norm, RMSNorm):
                norm.share_among(tp)
        self._groups //= tp.size
        self._log_decays = tp.cut(len(self._log_decays)).of(self._log_decays)

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        if self._log_decays.device != x.device:
            self._log_decays = forest.upload(self._log_decays)
        qkv = activate(self.qkv(x), "silu") if self._has_silu else self.qkv(x)
        q, k, v = qkv.view(len(x), 3, -1, self._dim).unbind(1)
        q, k = self.q_norm(q), self.k_norm(k)
        if self._rotary:
            q, k = self._rotary(q, forest), self._rotary(k, forest)
        log_decay = self._log_decays.expand(len(x), -1)
        mixed = self.mix(q * self._dim**-0.5, k, v, log_decay, forest, cache)
        normed = self._group_norm(mixed.reshape(len(x), self._groups, -1)).flatten(1)
        gated = normed * self.g_norm.get_parameter("weight") * activate(self.g_proj(x), "sigmoid")
        return self.out(gated.to(x.dtype))


class RingLinear(Ling2):
    weight_names = {**Ling2.weight_names, "layers.{}.mixer": _ATTENTION}

    def renormalises(self, hf: Any) -> bool:
        return getattr(hf, "norm_topk_prob", None) is not False

    def mixers(self, hf: Any, shape: DecoderConfig, rotary: Rotary) -> Iterator[Mixer]:
        """A group's last layer has softmax attention, as have those after the last whole group."""
        if getattr(hf, "score_function", "sigmoid") != "sigmoid":
            raise ArenoError(f"score_function '{hf.score_function}' is not supported; sigmoid is.")
        group = hf.layer_group_size
        for layer, softmax in enumerate(self.softmax_mixers(hf, shape, rotary)):
            is_linear = (layer + 1) % group and layer < hf.num_hidden_layers // group * group
            yield LightningAttention(hf, layer, shape, rotary) if is_linear else softmax

    def softmax_mixers(self, hf: Any, shape: DecoderConfig, rotary: Rotary) -> Iterator[Mixer]:
        return super().mixers(hf, shape, rotary)


class Ling2_5(RingLinear):
    """Its softmax layers have latent attention."""

    weight_names = {**RingLinear.weight_names, "layers.{}.mixer.o_proj": f"{_ATTENTION}.dense"}

    def softmax_mixers(self, hf: Any, shape: DecoderConfig, rotary: Rotary) -> Iterator[Mixer]:
        hf.attention_bias, hf.q_lora_rank = False, getattr(hf, "q_lora_rank", None)
        rope = hf.rope_parameters | {"partial_rotary_factor": 1}
        whole = Rotary(hf.qk_rope_head_dim, rope)
        for _ in range(hf.num_hidden_layers):
            yield LatentAttention(hf, whole, rope, hf.rms_norm_eps)


RING_LINEAR, LING2_5 = RingLinear(), Ling2_5()
