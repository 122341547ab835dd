"""The tensors behind the paged cache. Each mixer says what it keeps, so layers may differ."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from areno.forest import Forest
from areno.nn.sharding import Splittable

# A slot for every token; for every recent token; or for a whole sequence.
Kind = Literal["tokens", "window", "states"]


class Mixer(Splittable):
    """A layer that lets tokens see each other: the only kind that knows of forests and caches."""

    # The shape of each tensor that generation keeps in one slot.
    cached_shapes: tuple[tuple[int, ...], ...] = ()
    window: int | None = None  # how far back it sees, if not all the way
    is_recurrent = False

    @property
    def kind(self) -> Kind:
        return "states" if self.is_recurrent else "window" if self.window else "tokens"

    def forward(self, x: Tensor, forest: Forest, cache: "Cache | None") -> Tensor:
        raise TypeError(f"{type(self).__name__} must define forward(x, forest, cache).")


def mixers(model: nn.Module) -> list[Mixer]:
    return [module for module in model.modules() if isinstance(module, Mixer)]


def floats_in_a_slot(model: nn.Module, kind: Kind) -> int:
    return sum(math.prod(s) for m in mixers(model) if m.kind == kind for s in m.cached_shapes)


class Cache:
    def __init__(self, model: nn.Module, slots: dict[Kind, int]) -> None:
        # One block, never initialised: the system commits only the pages that get written,
        # and takes them all back when the cache is dropped.
        total = sum(count * floats_in_a_slot(model, kind) for kind, count in slots.items())
        free = next(model.parameters()).new_empty(total)
        self.stores: dict[Mixer, list[Tensor]] = {}
        for mixer in mixers(model):
            self.stores[mixer] = []
            for shape in mixer.cached_shapes:
                size = slots[mixer.kind] * math.prod(shape)
                self.stores[mixer].append(free[:size].view(-1, *shape))
                free = free[size:]

    def write(self, mixer: Mixer, forest: Forest, *states: Tensor) -> list[Tensor]:
        """Stores the forest's `states` [tokens, ...], and returns the stores [slots, ...]."""
        slots = forest.window.cache_slots if mixer.window and forest.window else forest.cache_slots
        assert slots is not None
        stores = self.stores[mixer]
        for store, state in zip(stores, states, strict=True):
            store.index_copy_(0, slots, state)
        return stores

    def copy(self, kind: Kind, pairs: Sequence[tuple[int, int]]) -> None:
        """Copies slots, from and to. Every source is read before any target is written."""
        if not pairs:
            return
        read, write = torch.tensor(pairs).T
        for mixer, stores in self.stores.items():
            for store in stores if mixer.kind == kind else ():
                store[write] = store[read]
