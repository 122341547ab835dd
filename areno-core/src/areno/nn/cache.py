"""The tensors behind the paged cache. Each mixer says what it keeps, so layers may differ."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from areno.forest import Forest
from areno.nn.sharding import Splittable


class Mixer(Splittable):
    """A layer that lets tokens see each other: the only kind that knows of forests and caches."""

    # The shape of each tensor that generation keeps for one token.
    cached_shapes: tuple[tuple[int, ...], ...]

    def forward(self, x: Tensor, forest: Forest, cache: "Cache | None") -> Tensor:
        raise TypeError(f"{type(self).__name__} must define forward(x, forest, cache).")


def _mixers(model: nn.Module) -> list[Mixer]:
    return [module for module in model.modules() if isinstance(module, Mixer)]


def cached_floats_per_token(model: nn.Module) -> int:
    return sum(math.prod(shape) for mixer in _mixers(model) for shape in mixer.cached_shapes)


class Cache:
    def __init__(self, model: nn.Module, slots: int) -> None:
        # One block, never initialised: the system commits only the pages that get written,
        # and takes them all back when the cache is dropped.
        free = next(model.parameters()).new_empty(slots * cached_floats_per_token(model))
        self._stores: dict[Mixer, list[Tensor]] = {}
        for mixer in _mixers(model):
            self._stores[mixer] = []
            for shape in mixer.cached_shapes:
                size = slots * math.prod(shape)
                self._stores[mixer].append(free[:size].view(slots, *shape))
                free = free[size:]

    def write(self, mixer: Mixer, forest: Forest, *states: Tensor) -> list[Tensor]:
        """Stores the forest's `states` [tokens, ...], and returns the stores [slots, ...]."""
        assert forest.cache_slots is not None
        stores = self._stores[mixer]
        for store, state in zip(stores, states, strict=True):
            store.index_copy_(0, forest.cache_slots, state)
        return stores

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies slots. Every source is read before any target is written."""
        read, write = torch.tensor(sources), torch.tensor(targets)
        for stores in self._stores.values():
            for store in stores:
                store[write] = store[read]
