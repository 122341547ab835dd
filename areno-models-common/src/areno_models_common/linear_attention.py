"""Linear attention and a causal convolution: the recurrent parts of state-space layers.

Each token does: S <- exp(g) * S + outer(k, v);  out = q S.  That is both lightning attention (Qin
et al., 2024) and Mamba-2's scan (Dao and Gu, 2024).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from areno.internal import Fused, PagedCache
from areno.plugin import Cache, Forest, Group, Mixer, activate, shrink
from areno_models_common.convolution import convolve, convolve_step, with_tail
from areno_models_common.scan import Scan, TokenShare, scan_forest

_CHUNK = 64


class _Scanner(Mixer, ABC):
    is_recurrent = can_replay = shares_tokens = True
    cached_dtype = torch.float32

    @abstractmethod
    def scan(
        self, inputs: Sequence[Tensor], lengths: Tensor, states: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]: ...

    @abstractmethod
    def step(self, inputs: Sequence[Tensor], store: Tensor, slots: Tensor) -> Tensor:
        """Scans one token of each sequence, and updates the states in `slots` of `store`."""

    def for_own_heads(self, share: TokenShare, count: int) -> tuple[Scan, Sequence[int]]:
        """Returns the scan of the `count` heads that this rank takes, and its state's shape."""
        return self.scan, (count, *self.cached_shapes[0][1:])

    def over(self, inputs: Sequence[Tensor], forest: Forest, cache: Cache | None) -> Tensor:
        """Scans `inputs` [tokens, ...] in fp32."""
        if share := forest.share:
            heads = inputs[0].shape[1]
            own = [share.to_heads(x, heads).float() for x in inputs]
            scan, shape = self.for_own_heads(share, own[0].shape[1])
            mixed = scan_forest(self, scan, own, share.whole, cache, [shape])
            return share.to_tokens(mixed.to(inputs[0].dtype), heads)
        wide = [x.float() for x in inputs]
        if not isinstance(cache, PagedCache) or (slots := forest.state_slots) is None:
            return scan_forest(self, self.scan, wide, forest, cache).to(inputs[0].dtype)
        (store,) = cache.stores[self]
        return self.step(wide, store, slots).to(inputs[0].dtype)


class CausalConvolution(_Scanner):
    """A `CausalConvolution` mixes each channel over the last `kernel` tokens. Each of `sizes` is a
    group of channels that tensor parallelism divides evenly."""

    is_batch_invariant = True

    def __init__(self, sizes: Sequence[int], kernel: int, bias: bool) -> None:
        super().__init__()
        self.out_sizes = tuple(sizes)
        self.weight = nn.Parameter(torch.empty(sum(sizes), 1, kernel))
        self.bias = nn.Parameter(torch.empty(sum(sizes))) if bias else None
        self.cached_shapes = ((kernel - 1, sum(sizes)),)

    def can_split(self, ranks: int) -> bool:
        return not any(size % ranks for size in self.out_sizes)

    def split(self, tp: Group) -> None:
        cuts = [*map(tp.cut, self.out_sizes)]
        for leaf in dict(self.named_parameters()):
            shrink(self, leaf, *cuts)
        self.out_sizes = tuple(cut.size for cut in cuts)
        self.cached_shapes = ((self.weight.shape[2] - 1, len(self.weight)),)

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        return self.over([x], forest, cache)

    def scan(
        self, inputs: Sequence[Tensor], lengths: Tensor, states: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        return _convolve(self.weight, self.bias, inputs, lengths, states)

    def step(self, inputs: Sequence[Tensor], store: Tensor, slots: Tensor) -> Tensor:
        output = convolve_step(inputs[0], self.weight[:, 0], store, slots)
        return output if self.bias is None else output + self.bias

    def for_own_heads(self, share: TokenShare, count: int) -> tuple[Scan, Sequence[int]]:
        weight = share.own_heads(self.weight, len(self.weight))
        bias = None if self.bias is None else share.own_heads(self.bias, len(self.bias))
        return partial(_convolve, weight, bias), (weight.shape[2] - 1, count)


def _convolve(
    weight: Tensor,
    bias: Tensor | None,
    inputs: Sequence[Tensor],
    lengths: Tensor,
    states: Sequence[Tensor],
) -> tuple[Tensor, Sequence[Tensor]]:
    seen, tail = with_tail(inputs[0], states[0], lengths)
    output = convolve(seen, weight[:, 0])
    return output if bias is None else output + bias, [tail]


class LinearAttention(_Scanner):
    def __init__(self, heads: int, key_dim: int, value_dim: int) -> None:
        super().__init__()
        self.cached_shapes = ((heads, key_dim, value_dim),)

    def can_split(self, ranks: int) -> bool:
        return not self.cached_shapes[0][0] % ranks

    def split(self, tp: Group) -> None:
        ((heads, *dims),) = self.cached_shapes
        self.cached_shapes = ((heads // tp.size, *dims),)

    def mix(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        forest: Forest,
        cache: Cache | None,
    ) -> Tensor:
        """Returns [tokens, heads, value] for `q` and `k` [tokens, heads, key], `v` [tokens, heads,
        value] and `log_decay` [tokens, heads]."""
        return self.over([q, k, v, log_decay[..., None]], forest, cache)

    def scan(
        self, inputs: Sequence[Tensor], lengths: Tensor, states: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Padding is all zeros, so it neither decays the state nor adds to it."""
        q, k, v, log_decay = (x.transpose(1, 2) for x in inputs)
        output, state = linear_attention(q, k, v, log_decay, *states)
        return output.transpose(1, 2), [state]

    def step(self, inputs: Sequence[Tensor], store: Tensor, slots: Tensor) -> Tensor:
        q, k, v, log_decay = (x[:, :, None] for x in inputs)
        return linear_attention_step(q, k, v, log_decay, store, slots)[:, :, 0]


class Mamba2Scan(LinearAttention):
    """Mamba-2 is linear attention whose decay depends on the token. Its C, B and x are the queries,
    keys and values, and several heads share one C and one B."""

    is_batch_invariant = True

    def select(
        self, owner: Any, inputs: Sequence[Tensor], forest: Forest, cache: Cache | None
    ) -> Tensor:
        """Returns [tokens, heads * value] for x, B, C and the time steps, each as [tokens, ...].
        `owner` has `dt_bias`, `A_log`, `D` and `time_step_limit`."""
        (values, *shared, step), ((heads, key, _),) = inputs, self.cached_shapes
        grouped = [each.unflatten(1, (-1, key)) for each in shared]
        keys, queries = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in grouped)
        values = values.unflatten(1, (heads, -1))
        step = activate(step + owner.dt_bias, "softplus").clamp(*owner.time_step_limit)
        log_decay = -owner.A_log.exp() * step
        mixed = self.mix(queries, keys, values * step[..., None], log_decay, forest, cache)
        return (mixed + values * owner.D[:, None]).flatten(1)


@Fused
def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Takes and returns what the op `delta_rule` does, with one decay for a head and no `beta`."""
    outputs, chunks = [], [x.split(_CHUNK, dim=2) for x in (q, k, v, log_decay)]
    for q, k, v, log_decay in zip(*chunks, strict=True):
        # The log decay from token j to i is summed afresh: a difference of sums loses digits.
        between = log_decay.expand(-1, -1, -1, q.shape[2]).tril(-1).cumsum(2)
        decay, kept = between.exp().tril(), log_decay.cumsum(2).exp()
        outputs.append((q * kept) @ state + (q @ k.mT * decay) @ v)
        state = kept[:, :, -1:] * state + (k * decay[:, :, -1, :, None]).mT @ v
    return torch.cat(outputs, dim=2), state


@Fused
def linear_attention_step(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, states: Tensor, slots: Tensor
) -> Tensor:
    """Runs `linear_attention` for one token per row, updating `slots` of `states` in place."""
    output, after = linear_attention(q, k, v, log_decay, states.index_select(0, slots))
    states.index_copy_(0, slots, after)
    return output
