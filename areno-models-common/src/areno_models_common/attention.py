"""Grouped-query softmax attention."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from areno.internal import PageTable, attention, grouped_linear, paged_attention
from areno.plugin import Cache, Forest, Group, Linear, Mixer, RMSNorm, activate
from areno_models_common.rope import Rotary


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forest: Forest,
    scale: float,
    window: int | None = None,
    whole_images: bool = False,
    *,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends from `q` to `k` and `v`, which are the forest's own or what `Cache.write` returned.
    With `whole_images`, attention among the tokens of one image is bidirectional. `cap`
    soft-caps the scores, and `sinks` [heads] are scores that join the softmax and have no value."""
    if forest.share:
        return forest.share.attend(q, k, v, scale, window, whole_images, cap, sinks)
    visibility = forest.window.visibility if window and forest.window else forest.visibility
    if isinstance(visibility, PageTable):
        return paged_attention(q, k, v, visibility, scale, window, cap, sinks)
    ahead = forest.image_left if whole_images else None
    return attention(q, k, v, visibility, scale, window, ahead, cap, sinks)


def linear_by_head(x: Tensor, weight: Tensor) -> Tensor:
    """Projects `x` [tokens, heads, in] by `weight` [heads, out, in], batch-invariantly on a CPU."""
    tokens, heads, _ = x.shape
    if not x.is_cpu:
        return (x.transpose(0, 1) @ weight.mT).transpose(0, 1)
    y = grouped_linear(x.transpose(0, 1).flatten(0, 1), weight, torch.arange(1, heads + 1) * tokens)
    return y.view(heads, tokens, -1).transpose(0, 1)


def heads_divide(heads: int, kv_heads: int, ranks: int) -> bool:
    return not heads % ranks and not (kv_heads % ranks and ranks % kv_heads)


class Attention(Mixer):
    can_replay = shares_tokens = is_batch_invariant = True

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        rotary: Rotary | None,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: Callable[[int], nn.Module] = nn.Identity,
        gated: bool = False,
        window: int | None = None,
    ) -> None:
        """Builds the layer. If `gated`, each query head is followed by a sigmoid output gate."""
        super().__init__()
        self.rotary, self.head_dim, self.window = rotary, head_dim, window
        self._widths = head_dim * (1 + gated), head_dim, head_dim
        self.cached_shapes = ((kv_heads, head_dim),) * 2
        sizes = (
            n * width for n, width in zip((heads, kv_heads, kv_heads), self._widths, strict=True)
        )
        self.qkv = Linear(hidden_size, *sizes, bias=qkv_bias)
        self.out = Linear(heads * head_dim, hidden_size, bias=out_bias)
        self.q_norm, self.k_norm = qk_norm(head_dim), qk_norm(head_dim)

    def can_split(self, ranks: int) -> bool:
        return heads_divide(
            self.qkv.out_sizes[0] // self._widths[0], self.cached_shapes[0][0], ranks
        )

    def split(self, tp: Group) -> None:
        self.qkv.split_outputs(tp, *map(tp.cut, self.qkv.out_sizes, self._widths))
        self.out.split_inputs(tp, self.head_dim)
        self.cached_shapes = ((self.qkv.out_sizes[1] // self.head_dim, self.head_dim),) * 2
        for norm in (self.q_norm, self.k_norm):
            if isinstance(norm, RMSNorm):
                norm.share_among(tp)

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        heads = self.qkv(x).view(x.shape[0], -1, self.head_dim)  # [tokens, all heads, head_dim]
        q, k, v = heads.split_with_sizes([size // self.head_dim for size in self.qkv.out_sizes], 1)
        q, gate = (q[:, ::2], q[:, 1::2]) if self._widths[0] > self.head_dim else (q, None)
        q, k = self.q_norm(q), self.k_norm(k)
        if self.rotary:
            q, k = self.rotary(q, forest), self.rotary(k, forest)
        if cache is not None:
            k, v = cache.write(self, forest, k, v)
        mixed = attend(q, k, v, forest, self.head_dim**-0.5, self.window)
        return self.out((mixed if gate is None else mixed * activate(gate, "sigmoid")).flatten(1))
