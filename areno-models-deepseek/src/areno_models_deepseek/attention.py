"""Multi-head latent attention (MLA), from DeepSeek-V2.

A token's keys and values come from one small latent, and only that is cached. Generation folds the
expansion into the queries and the output, and reads the latents as they are. So does training on
one CPU rank, to get the same bits. Elsewhere it expands the latents, which takes less arithmetic.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.plugin import (
    ArenoError,
    Cache,
    Forest,
    Group,
    Linear,
    Mixer,
    RMSNorm,
    Rotary,
    attend,
    linear_by_head,
)

LATENT_EPS = 1e-6  # transformers gives the latent norms this epsilon, whatever the config says


class LatentAttention(Mixer):
    can_replay = shares_tokens = is_batch_invariant = True

    def __init__(
        self, hf: Any, rotary: Rotary, rope: Mapping[str, Any], eps: float = LATENT_EPS
    ) -> None:
        super().__init__()
        size, heads, bias = hf.hidden_size, hf.num_attention_heads, hf.attention_bias
        self._plain, self._turned = hf.qk_nope_head_dim, hf.qk_rope_head_dim
        self._key, self._value = self._plain + self._turned, hf.v_head_dim
        if self._value > self._key:
            raise ArenoError("v_head_dim cannot be more than the keys' size.")
        self._rotary, self._is_interleaved = rotary, getattr(hf, "rope_interleave", True)
        stretch = math.log(max(rope.get("factor", 1), 1))
        self._scale = (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * stretch) ** 2 * self._key**-0.5
        self._is_low_rank = hf.q_lora_rank is not None
        if self._is_low_rank:
            self.q_a_proj = Linear(size, hf.q_lora_rank, bias=bias)
            self.q_a_layernorm = RMSNorm(hf.q_lora_rank, eps)
        self.add_module(self._query_name, Linear(hf.q_lora_rank or size, heads * self._key))
        self.kv_a_proj_with_mqa = Linear(size, hf.kv_lora_rank + self._turned, bias=bias)
        self.kv_a_layernorm = RMSNorm(hf.kv_lora_rank, eps)
        self.kv_b_proj = Linear(hf.kv_lora_rank, heads * (self._plain + self._value))
        self.o_proj = Linear(heads * self._value, size, bias=bias)
        self.cached_shapes = ((1, hf.kv_lora_rank + self._turned),)
        self._heads = heads

    @property
    def _query_name(self) -> str:
        return "q_b_proj" if self._is_low_rank else "q_proj"

    def can_split(self, ranks: int) -> bool:
        return not self._heads % ranks

    def split(self, tp: Group) -> None:
        for projection in (getattr(self, self._query_name), self.kv_b_proj):
            projection.split_outputs(tp, tp.cut(len(projection.weight)))
        self.o_proj.split_inputs(tp)

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        return self.o_proj(self.heads(x, forest, cache).flatten(1))

    def heads(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        """Returns each head's output, as [tokens, heads, value]."""
        q = getattr(self, self._query_name)(
            self.q_a_layernorm(self.q_a_proj(x)) if self._is_low_rank else x
        )
        q_plain, q_turned = q.unflatten(1, (-1, self._key)).split([self._plain, self._turned], 2)
        latent, k_turned = self.kv_a_proj_with_mqa(x)[:, None].tensor_split([-self._turned], 2)
        latents = torch.cat([self.kv_a_layernorm(latent), self._turn(k_turned, forest)], 2)
        if cache is not None:
            (latents,) = cache.write(self, forest, latents)
        can_be_exact = x.is_cpu and self.kv_b_proj.tp.size == 1 and not forest.share
        mix = self._folded if forest.is_generating or can_be_exact else self._expanded
        return mix(q_plain, self._turn(q_turned, forest), latents, forest)

    def _expanded(
        self, q_plain: Tensor, q_turned: Tensor, latents: Tensor, forest: Forest
    ) -> Tensor:
        latent, k_turned = latents.tensor_split([-self._turned], 2)
        expanded = self.kv_b_proj(latent[:, 0]).unflatten(1, (q_plain.shape[1], -1))
        k_plain, v = expanded.split([self._plain, self._value], 2)
        k_turned = self.kv_b_proj.tp.fan_out(k_turned).expand(-1, v.shape[1], -1)
        q, k = torch.cat([q_plain, q_turned], 2), torch.cat([k_plain, k_turned], 2)
        v = F.pad(v, (0, self._key - self._value))  # the op needs values as wide as the keys
        return attend(q, k, v, forest, self._scale)[..., : self._value]

    def _folded(self, q_plain: Tensor, q_turned: Tensor, latents: Tensor, forest: Forest) -> Tensor:
        by_head = self.kv_b_proj.matrix(q_plain.dtype).unflatten(0, (q_plain.shape[1], -1))
        to_keys, to_values = by_head.split([self._plain, self._value], 1)
        q = torch.cat([linear_by_head(q_plain, to_keys.mT), q_turned], 2)
        mixed = attend(q, latents, latents, forest, self._scale)[..., : -self._turned]
        return linear_by_head(mixed, to_values)

    def _turn(self, x: Tensor, forest: Forest) -> Tensor:
        """Applies RoPE to `x`. If its rotary pairs are neighbouring channels, they are first
        reordered into two halves, as `Rotary` expects, which changes no score."""
        halves = torch.cat([x[..., ::2], x[..., 1::2]], 2) if self._is_interleaved else x
        return self._rotary(halves, forest)
