"""The gated delta rule as a mixer, with its short causal convolution."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from areno.internal import PagedCache, delta_rule, delta_step
from areno.plugin import Cache, Forest, Group, Mixer, activate, shrink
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
        convolve = partial(self._convolved, self.conv.get_parameter("weight")[:, 0], self.sizes)
        if not isinstance(cache, PagedCache) or (slots := forest.state_slots) is None:
            return scan_forest(self, partial(self._scan, convolve), inputs, forest, cache)
        tails, matrices = cache.stores[self]
        seen = torch.cat([tails.index_select(0, slots), qkv[:, None]], dim=1)
        tails.index_copy_(0, slots, seen[:, 1:])
        gates = (x[:, :, None] for x in inputs[1:])
        (q, k, v), (log_decay, beta) = convolve(seen, qkv.dtype), gates
        return delta_step(q, k, v, log_decay, beta, matrices, slots)[:, :, 0]

    def _across_ranks(
        self, inputs: Sequence[Tensor], share: TokenShare, cache: Cache | None
    ) -> Tensor:
        heads, weight = self.sizes[0] // self.key_dim, self.conv.get_parameter("weight")[:, 0]
        taps = [share.own_heads(part, heads) for part in weight.split_with_sizes(self.sizes)]
        parts = *inputs[0].split_with_sizes(self.sizes, 1), *inputs[1:]
        q, k, v, log_decay, beta = (share.to_heads(x, heads) for x in parts)
        qkv, matrix = torch.cat([q, k, v], 1), (beta.shape[1], self.key_dim, self.value_dim)
        scan = partial(self._scan, partial(self._convolved, torch.cat(taps), [*map(len, taps)]))
        shapes = (self._kernel - 1, qkv.shape[1]), matrix
        mixed = scan_forest(self, scan, [qkv, log_decay, beta], share.whole, cache, shapes)
        return share.to_tokens(mixed, heads)

    def _update_shapes(self) -> None:
        vars(self.conv)["out_sizes"] = self.sizes
        matrix = self.sizes[2] // self.value_dim, self.key_dim, self.value_dim
        self.cached_shapes = (self._kernel - 1, sum(self.sizes)), matrix

    def _scan(
        self,
        convolve: Callable[[Tensor, torch.dtype], list[Tensor]],
        inputs: Sequence[Tensor],
        lengths: Tensor,
        states: Sequence[Tensor],
    ) -> tuple[Tensor, Sequence[Tensor]]:
        (qkv, log_decay, beta), (tail, matrix) = inputs, states
        seen = torch.cat([tail, qkv], dim=1)
        latest = lengths[:, None] + torch.arange(self._kernel - 1, device=seen.device)
        tail = seen.gather(1, latest[..., None].expand_as(tail))
        q, k, v = convolve(seen, qkv.dtype)
        log_decay, beta = log_decay.transpose(1, 2), beta.transpose(1, 2)
        output, matrix = delta_rule(q, k, v, log_decay, beta, matrix)
        return output.transpose(1, 2), (tail, matrix)

    def _convolved(
        self, weight: Tensor, sizes: Sequence[int], seen: Tensor, dtype: torch.dtype
    ) -> list[Tensor]:
        """Convolves `seen` [segments, tail + tokens, q + k + v], and returns q, k and v, each as
        [segments, heads, tokens, dim]."""
        taps, count = weight.T, seen.shape[1] - self._kernel + 1
        first, *others = (seen[:, lag : lag + count] * tap for lag, tap in enumerate(taps))
        q, k, v = activate(sum(others, first), "silu").split(list(sizes), dim=2)
        v = v.unflatten(2, (-1, self.value_dim))
        q, k = (self._normalised(x.unflatten(2, (-1, self.key_dim)), v.shape[2]) for x in (q, k))
        return [x.to(dtype).transpose(1, 2) for x in (q * self.key_dim**-0.5, k, v)]

    @staticmethod
    def _normalised(x: Tensor, heads: int) -> Tensor:
        """L2-normalises each head of `x`, and repeats it for the value heads that share it."""
        x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return x.repeat_interleave(heads // x.shape[2], dim=2)
