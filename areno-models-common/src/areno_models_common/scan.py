"""Runs a recurrent layer over a token forest. A segment starts from its parent's last state."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor

from areno.internal import PagedCache, PrefixCache, Visibility
from areno.plugin import Cache, Forest, Mixer

# A scan maps (zero-padded inputs [segments, tokens, ...], lengths, states) to (outputs, states).
Scan = Callable[[Sequence[Tensor], Tensor, Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]


class TokenShare(Protocol):
    """`Forest.share` under context parallelism, which areno-distributed implements."""

    whole: Forest

    def to_heads(self, x: Tensor, heads: int) -> Tensor: ...

    def to_tokens(self, y: Tensor, heads: int) -> Tensor: ...

    def own_heads(self, weight: Tensor, heads: int) -> Tensor: ...


@dataclass(frozen=True)
class _Wave:
    """A batch of segments of the same depth whose lengths are within a factor of 2."""

    segments: list[int]
    stored: Tensor | None  # which of their last states generation stores, unless it is each once
    tokens: Tensor  # [segments, longest]: indices into the forest, padded with len(forest)
    lengths: Tensor  # [segments]
    # In generation, these give each segment's starting cache slot, and whether it has one.
    sources: Tensor
    resumes: Tensor
    slots: Tensor  # where the `stored` states go


@dataclass(frozen=True)
class _Walk:
    waves: list[_Wave]
    order: Tensor  # [tokens]: each token's index in the waves' padded outputs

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
            ends = [states[segment][1] for segment in segments] if states else []
            stored = [place for place, slots in enumerate(ends) for _ in slots]
            chosen = None if stored == [*range(len(segments))] else forest.upload(stored)
            uploaded = map(forest.upload, (*tensors, [*chain(*ends)]))
            waves.append(_Wave(segments, chosen, *uploaded))
            places.append(tokens.flatten())
        return cls(waves, forest.upload(torch.cat(places).argsort()[: len(forest)]))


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
        own = [
            x.index_select(0, wave.tokens.flatten()).unflatten(0, wave.tokens.shape) for x in padded
        ]
        output, states = scan(own, wave.lengths, starts)
        outputs.append(output.flatten(0, 1))
        if stores:
            last_states.append(states)
        else:
            ends |= zip(wave.segments, zip(*(s.unbind() for s in states), strict=True), strict=True)
    if isinstance(cache, PrefixCache):
        cache.leave(mixer, ends[len(forest.parents) - 1])
    if stores:  # write last, as one segment may end in the slot that another starts from
        for wave, states in zip(walk.waves, last_states, strict=True):
            for store, state in zip(stores, states, strict=True):
                stored = state if wave.stored is None else state.index_select(0, wave.stored)
                store.index_copy_(0, wave.slots, stored)
    return torch.cat(outputs).index_select(0, walk.order)


def _cached_states(store: Tensor, wave: _Wave) -> Tensor:
    resumes = wave.resumes.view(-1, *[1] * (store.ndim - 1))
    return store.index_select(0, wave.sources).masked_fill_(~resumes, 0)
