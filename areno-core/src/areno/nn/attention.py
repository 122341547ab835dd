"""Softmax attention with grouped key/value heads."""

from torch import Tensor, nn

from areno import ops
from areno.forest import Forest
from areno.nn.cache import Cache, Mixer
from areno.nn.layers import Linear, RMSNorm
from areno.nn.rope import Rotary
from areno.nn.sharding import shrink
from areno.parallel.group import Group


class Attention(Mixer):
    def __init__(
        self,
        hidden_size: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        rotary: Rotary,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm_eps: float | None = None,
    ) -> None:
        super().__init__()
        self.rotary = rotary
        self.head_dim = head_dim
        self.head_counts = [heads, kv_heads, kv_heads]
        self.cached_shapes = (kv_heads, head_dim), (kv_heads, head_dim)
        self.qkv = Linear(hidden_size, *(n * head_dim for n in self.head_counts), bias=qkv_bias)
        self.out = Linear(heads * head_dim, hidden_size, bias=out_bias)
        self.q_norm = nn.Identity() if qk_norm_eps is None else RMSNorm(head_dim, qk_norm_eps)
        self.k_norm = nn.Identity() if qk_norm_eps is None else RMSNorm(head_dim, qk_norm_eps)

    def can_split(self, ranks: int) -> bool:
        heads, kv_heads, _ = self.head_counts
        return not heads % ranks and not (kv_heads % ranks and ranks % kv_heads)

    def split(self, tp: Group) -> None:
        self.qkv.split_outputs(tp, *(tp.cut(size, self.head_dim) for size in self.qkv.out_sizes))
        self.out.split_inputs(tp, self.head_dim)
        self.head_counts = [size // self.head_dim for size in self.qkv.out_sizes]
        self.cached_shapes = ((self.head_counts[1], self.head_dim),) * 2
        for norm in (self.q_norm, self.k_norm):
            if isinstance(norm, RMSNorm):
                shrink(norm, "weight", tp.everywhere(self.head_dim))

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        heads = self.qkv(x).view(x.shape[0], -1, self.head_dim)  # [tokens, all heads, head_dim]
        q, k, v = heads.split_with_sizes(self.head_counts, dim=1)
        cos, sin = self.rotary(forest.positions)
        q, k = ops.rope(self.q_norm(q), cos, sin), ops.rope(self.k_norm(k), cos, sin)
        if cache is not None:
            k, v = cache.write(self, forest, k, v)
        mixed = ops.attention(q, k, v, forest.visibility, self.head_dim**-0.5)
        return self.out(mixed.flatten(1))
