"""Recurrent mixers carry a state between tokens. A segment starts from its parent's last state."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from areno import ops
from areno.batch.forest import Forest, Visibility
from areno.distributed.group import Group
from areno.nn.cache import Cache, Mixer, PagedCache
from areno.nn.context import TokenShare
from areno.nn.prefix import PrefixCache
from areno.nn.sharding import shrink

# A scan maps (zero-padded inputs [segments, tokens, ...], lengths, states) to (outputs, states).
Scan = Callable[[Sequence[Tensor], Tensor, Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]


@dataclass(frozen=True)
class _Wave:
    """A `_Wave` batches segments of the same depth whose lengths are within a factor of 2."""

    segments: list[int]
    tokens: Tensor  # [segments, longest]: indices into the forest, padded with len(forest)
    lengths: Tensor  # [segments]
    # In generation, these give each segment's starting cache slot, and whether it has one.
    sources: Tensor
    resumes: Tensor


@dataclass(frozen=True)
class _Walk:
    waves: list[_Wave]
    order: Tensor  # [tokens]: each token's index in the waves' padded outputs
    # In generation, `kept` indexes the waves' final states to store, and `slots` says where.
    kept: Tensor
    slots: Tensor

    @classmethod
    def of(cls, forest: Forest) -> "_Walk":
        assert isinstance(forest.visibility, Visibility)
        edges, states = forest.visibility.token_offsets, forest.states
        waves, ordered = [], list(_group_waves(forest.parents, edges.diff().tolist()))
        places = []
        for segments in ordered:
            lengths = edges.diff()[segments]
            steps = torch.arange(int(lengths.max()))
            tokens = torch.where(
                steps < lengths[:, None], edges[segments, None] + steps, len(forest)
            )
            sources = [states[segment][0] for segment in segments] if states else []
            tensors = tokens, lengths, [s or 0 for s in sources], [s is not None for s in sources]
            waves.append(_Wave(segments, *map(forest.upload, tensors)))
            places.append(tokens.flatten())
        ends = [states[segment][1] for segment in chain(*ordered)] if states else []
        kept = [place for place, slots in enumerate(ends) for _ in slots]
        order = torch.cat(places).argsort()[: len(forest)]
        return cls(waves, *map(forest.upload, (order, kept, [*chain(*ends)])))


def _group_waves(parents: Sequence[int | None], lengths: Sequence[int]) -> Iterator[list[int]]:
    depths: list[int] = []
    waves = defaultdict(list)
    for segment, (parent, length) in enumerate(zip(parents, lengths, strict=True)):
        depths.append(0 if parent is None else depths[parent] + 1)
        waves[depths[-1], length.bit_length()].append(segment)
    return (waves[key] for key in sorted(waves))


def scan_forest(
    mixer: Mixer,
    scan: Scan,
    inputs: Sequence[Tensor],
    forest: Forest,
    cache: Cache | None,
    state_shapes: Sequence[Sequence[int]] | None = None,
) -> Tensor:
    """Runs `scan` over the segments, parents first. `inputs` and the result are [tokens, ...]. The
    states have the mixer's `cached_shapes`, unless `state_shapes` is given."""
    if _Walk not in forest.memo:
        forest.memo[_Walk] = _Walk.of(forest)
    walk: _Walk = forest.memo[_Walk]
    padded = [torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in inputs]
    shapes = state_shapes or mixer.cached_shapes
    blank = [inputs[0].new_zeros(shape, dtype=mixer.cached_dtype) for shape in shapes]
    ends: dict[int | None, Sequence[Tensor]] = {None: blank}
    stores = cache.stores[mixer] if isinstance(cache, PagedCache) else None
    if isinstance(cache, PrefixCache):
        ends[None] = cache.past.get(mixer, blank)
    outputs, last_states = [], []
    for wave in walk.waves:
        if stores:
            starts = [_cached_states(store, wave) for store in stores]
        else:
            inherited = (ends[forest.parents[segment]] for segment in wave.segments)
            starts = [torch.stack(each) for each in zip(*inherited, strict=True)]
        output, states = scan([x[wave.tokens] for x in padded], wave.lengths, starts)
        outputs.append(output.flatten(0, 1))
        if stores:
            last_states.append(states)
        else:
            ends |= zip(wave.segments, zip(*(s.unbind() for s in states), strict=True), strict=True)
    if isinstance(cache, PrefixCache):
        cache.leave(mixer, ends[len(forest.parents) - 1])
    if stores:  # write last, as one segment may end in the slot that another starts from
        for store, *parts in zip(stores, *last_states, strict=True):
            store.index_copy_(0, walk.slots, torch.cat(parts).index_select(0, walk.kept))
    return torch.cat(outputs).index_select(0, walk.order)


def _cached_states(store: Tensor, wave: _Wave) -> Tensor:
    resumes = wave.resumes.view(-1, *[1] * (store.ndim - 1))
    return store.index_select(0, wave.sources).masked_fill_(~resumes, 0)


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
        return ops.delta_step(q, k, v, log_decay, beta, matrices, slots)[:, :, 0]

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
        output, matrix = ops.delta_rule(q, k, v, log_decay, beta, matrix)
        return output.transpose(1, 2), (tail, matrix)

    def _convolved(
        self, weight: Tensor, sizes: Sequence[int], seen: Tensor, dtype: torch.dtype
    ) -> list[Tensor]:
        """Convolves `seen` [segments, tail + tokens, q + k + v], and returns q, k and v, each as
        [segments, heads, tokens, dim]."""
        taps, count = weight.T, seen.shape[1] - self._kernel + 1
        first, *others = (seen[:, lag : lag + count] * tap for lag, tap in enumerate(taps))
        q, k, v = F.silu(sum(others, first)).split(list(sizes), dim=2)
        v = v.unflatten(2, (-1, self.value_dim))
        q, k = (self._normalised(x.unflatten(2, (-1, self.key_dim)), v.shape[2]) for x in (q, k))
        return [x.to(dtype).transpose(1, 2) for x in (q * self.key_dim**-0.5, k, v)]

    @staticmethod
    def _normalised(x: Tensor, heads: int) -> Tensor:
        """L2-normalises each head of `x`, and repeats it for the value heads that share it."""
        x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return x.repeat_interleave(heads // x.shape[2], dim=2)
