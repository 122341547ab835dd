"""The gated delta rule as a mixer, with its short causal convolution."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from areno.internal import PagedCache, delta_rule, delta_step, rms_norm
from areno.plugin import Cache, Forest, Group, Mixer, activate, shrink
from areno_models_common.convolution import convolve, convolve_step, with_tail
from areno_models_common.scan import TokenShare, scan_forest


class DeltaMixer(Mixer):
    """A `DeltaMixer` runs a short causal convolution and then the gated delta rule. A model family
    subclasses it to add the projections."""

    is_recurrent = can_replay = shares_tokens = True
    cached_dtype = torch.float32

    def __init__(
        self, key_heads: int, value_heads: int, key_dim: int, value_dim: int, kernel: int
    ) -> None:
        super().__init__()
        self.key_dim, self.value_dim = key_dim, value_dim
        # `sizes` holds the widths of q, k and v.
        self.sizes = key_heads * key_dim, key_heads * key_dim, value_heads * value_dim
        self.conv = nn.Module()
        self.conv.weight = nn.Parameter(torch.empty(sum(self.sizes), 1, kernel))
        self._kernel = kernel
        self._update_shapes()

    def can_split(self, ranks: int) -> bool:
        return not self.sizes[0] // self.key_dim % ranks

    def split(self, tp: Group) -> None:
        cuts = [tp.cut(size) for size in self.sizes]
        shrink(self.conv, "weight", *cuts)
        self.sizes = cuts[0].size, cuts[1].size, cuts[2].size
        self._update_shapes()

    def mix(
        self, qkv: Tensor, log_decay: Tensor, beta: Tensor, forest: Forest, cache: Cache | None
    ) -> Tensor:
        """Returns the outputs [tokens, heads, value] for `qkv` [tokens, q + k + v], `log_decay`
        [tokens, heads, key or 1] and `beta` [tokens, heads]."""
        inputs = qkv, log_decay.float(), beta[..., None].float()
        if forest.share:
            return self._across_ranks(inputs, forest.share, cache)
        weight = self.conv.get_parameter("weight")[:, 0]
        if not isinstance(cache, PagedCache) or (slots := forest.state_slots) is None:
            return scan_forest(self, partial(self._scan, weight, self.sizes), inputs, forest, cache)
        tails, matrices = cache.stores[self]
        convolved = convolve_step(qkv, weight, tails, slots)[:, None]
        gates = (x[:, :, None] for x in inputs[1:])
        (q, k, v), (log_decay, beta) = self._by_head(convolved, self.sizes, qkv.dtype), gates
        return delta_step(q, k, v, log_decay, beta, matrices, slots)[:, :, 0]

    def _across_ranks(
        self, inputs: Sequence[Tensor], share: TokenShare, cache: Cache | None
    ) -> Tensor:
        heads, weight = self.sizes[0] // self.key_dim, self.conv.get_parameter("weight")[:, 0]
        taps = [share.own_heads(part, heads) for part in weight.split_with_sizes(self.sizes)]
        parts = *inputs[0].split_with_sizes(self.sizes, 1), *inputs[1:]
        q, k, v, log_decay, beta = (share.to_heads(x, heads) for x in parts)
        qkv, matrix = torch.cat([q, k, v], 1), (beta.shape[1], self.key_dim, self.value_dim)
        scan = partial(self._scan, torch.cat(taps), [*map(len, taps)])
        shapes = (self._kernel - 1, qkv.shape[1]), matrix
        mixed = scan_forest(self, scan, [qkv, log_decay, beta], share.whole, cache, shapes)
        return share.to_tokens(mixed, heads)

    def _update_shapes(self) -> None:
        vars(self.conv)["out_sizes"] = self.sizes
        matrix = self.sizes[2] // self.value_dim, self.key_dim, self.value_dim
        self.cached_shapes = (self._kernel - 1, sum(self.sizes)), matrix

    def _scan(
        self,
        weight: Tensor,
        sizes: Sequence[int],
        inputs: Sequence[Tensor],
        lengths: Tensor,
        states: Sequence[Tensor],
    ) -> tuple[Tensor, Sequence[Tensor]]:
        (qkv, log_decay, beta), (tail, matrix) = inputs, states
        seen, tail = with_tail(qkv, tail, lengths)
        q, k, v = self._by_head(convolve(seen, weight), sizes, qkv.dtype)
        log_decay, beta = log_decay.transpose(1, 2), beta.transpose(1, 2)
        output, matrix = delta_rule(q, k, v, log_decay, beta, matrix)
        return output.transpose(1, 2), (tail, matrix)

    def _by_head(self, convolved: Tensor, sizes: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        """Splits [segments, tokens, q + k + v] into three of [segments, heads, tokens, dim]."""
        q, k, v = activate(convolved, "silu").flatten(0, 1).split(list(sizes), dim=1)
        v = v.unflatten(1, (-1, self.value_dim))
        q, k = self._normalised(q, v.shape[1], self.key_dim**-0.5), self._normalised(k, v.shape[1])
        return [x.to(dtype).unflatten(0, (len(convolved), -1)).transpose(1, 2) for x in (q, k, v)]

    def _normalised(self, x: Tensor, heads: int, length: float = 1.0) -> Tensor:
        """Scales each head of `x` to `length`, and repeats it for the value heads that share it."""
        dim = self.key_dim
        x = rms_norm(x.unflatten(1, (-1, dim)), x.new_full((dim,), length / dim**0.5), 1e-6 / dim)
        return x if heads == x.shape[1] else x.repeat_interleave(heads // x.shape[1], dim=1)
