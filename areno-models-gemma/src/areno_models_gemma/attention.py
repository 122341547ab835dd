"""A Gemma 4 attention layer is sliding or full, and may reuse an earlier layer's keys and
values."""

from typing import Any

from torch import Tensor

from areno.plugin import Cache, Forest, Group, Linear, Mixer, RMSNorm, Rotary, attend, heads_divide

# `Lent` maps a layer type to the keys and values that the last layers of that type reuse.
Lent = dict[str, tuple[Tensor, Tensor]]


class GemmaAttention(Mixer):
    can_replay = shares_tokens = is_batch_invariant = True

    def __init__(self, hf: Any, layer: int, rotary: Rotary) -> None:
        super().__init__()
        own, eps = hf.per_layer_config[layer], hf.rms_norm_eps
        self._type, self._sharing = hf.layer_types[layer], hf.kv_sharing_modes[layer]
        self.window = hf.sliding_window if self._type == "sliding_attention" else None
        self._whole_images = bool(self.window) and hf.use_bidirectional_attention == "vision"
        self._rotary, self._dim = rotary, own.head_dim
        self._heads = hf.num_attention_heads, own.num_key_value_heads

        # A layer may project no keys or values, or may use its keys, before their norm, as values.
        extra = (
            0 if self._sharing == "reuse" else 1 if hf.attention_k_eq_v and not self.window else 2
        )
        queries, keys = (count * self._dim for count in self._heads)
        self.qkv = Linear(hf.hidden_size, queries, *[keys] * extra, bias=hf.attention_bias)
        self.out = Linear(queries, hf.hidden_size, bias=hf.attention_bias)
        self.q_norm = RMSNorm(self._dim, eps)
        self.k_norm = RMSNorm(self._dim, eps, weighted=bool(extra))
        self.v_norm = RMSNorm(self._dim, eps, weighted=False)
        self._declare_cache()

    def can_split(self, ranks: int) -> bool:
        return heads_divide(*self._heads, ranks)

    def split(self, tp: Group) -> None:
        self.qkv.split_outputs(tp, *(tp.cut(size, self._dim) for size in self.qkv.out_sizes))
        self.out.split_inputs(tp, self._dim)
        self.q_norm.share_among(tp)
        self.k_norm.share_among(tp)
        self._declare_cache()

    def forward(
        self, x: Tensor, forest: Forest, cache: Cache | None, lent: Lent | None = None
    ) -> Tensor:
        assert lent is not None
        q, *own = (
            part.unflatten(1, (-1, self._dim)) for part in self.qkv(x).split(self.qkv.out_sizes, 1)
        )
        if own:
            k, v = self._rotary(self.k_norm(own[0]), forest), self.v_norm(own[-1])
            if cache is not None:
                k, v = cache.write(self, forest, k, v)
            if self._sharing == "store":
                lent.setdefault(self._type, (k, v))  # a recomputed layer must not replace them
        else:
            k, v = lent[self._type]
        q = self._rotary(self.q_norm(q), forest)
        return self.out(attend(q, k, v, forest, 1.0, self.window, self._whole_images).flatten(1))

    def _declare_cache(self) -> None:
        self.cached_shapes = (
            tuple((size // self._dim, self._dim) for size in self.qkv.out_sizes[1:2]) * 2
        )
