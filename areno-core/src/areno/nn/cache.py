"""Caches of keys, values and recurrent states. Each mixer declares what it stores there."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from areno import ops
from areno.batch.forest import Forest
from areno.hardware.device import ALIGNMENT, upload
from areno.hardware.gpu_memory import FixedAddress
from areno.nn.sharding import Splittable

# A layer keeps one slot per token, per token in its sliding window, or per sequence (recurrent).
Kind = Literal["tokens", "window", "states"]


class Mixer(Splittable):
    """A layer that lets tokens see each other, as attention does. No other kind of
    layer reads the forest's structure or the cache."""

    # These are the shapes of the tensors that generation keeps in one cache slot.
    cached_shapes: tuple[tuple[int, ...], ...] = ()
    cached_dtype: torch.dtype | None = None  # None means the model's dtype
    window: int | None = None  # the sliding window in tokens; None means the whole context
    is_recurrent = False
    # True if the decode step reads no tensor values on the host, so a CUDA graph can replay it.
    can_replay = False
    # True if it mixes tokens only through `attend` or a stock scan, which --cp-size can divide.
    shares_tokens = False

    @property
    def kind(self) -> Kind:
        return "states" if self.is_recurrent else "window" if self.window else "tokens"

    def forward(self, x: Tensor, forest: Forest, cache: "Cache | None") -> Tensor:
        raise TypeError(f"{type(self).__name__} must define forward(x, forest, cache).")


def mixers(model: nn.Module) -> list[Mixer]:
    return [module for module in model.modules() if isinstance(module, Mixer)]


def bytes_in_a_slot(model: nn.Module, kind: Kind, dtype: torch.dtype) -> int:
    return sum(
        math.prod(shape) * (mixer.cached_dtype or dtype).itemsize
        for mixer in mixers(model)
        if mixer.kind == kind
        for shape in mixer.cached_shapes
    )


@dataclass(frozen=True)
class CacheSize:
    slots: dict[Kind, int]
    page_size: int


class Cache(ABC):
    """A `Cache` holds what the mixers made of tokens that come before the forest's."""

    @abstractmethod
    def write(self, mixer: Mixer, forest: Forest, *states: Tensor) -> list[Tensor]:
        """Writes the forest's `states` [tokens, ...], and returns `mixer`'s stores [slots, ...]."""


class PagedCache(Cache):
    """Generation uses this cache. Each store ends in a spare page or state, for padding."""

    def __init__(
        self, model: nn.Module, size: CacheSize, memory: FixedAddress, dtype: torch.dtype
    ) -> None:
        self.size, self._device = size, memory.device
        places, total = [], 0
        for mixer in mixers(model):
            count = size.slots[mixer.kind] + (1 if mixer.is_recurrent else size.page_size)
            own_dtype = mixer.cached_dtype or dtype
            for shape in mixer.cached_shapes:
                length = count * math.prod(shape) * own_dtype.itemsize
                places.append((mixer, slice(total, total + length), own_dtype, (count, *shape)))
                total += -(-length // ALIGNMENT) * ALIGNMENT
        # The cache is one uninitialised block. On a CPU the system commits only the pages that get
        # written, and takes them all back when the cache is dropped.
        block = memory.allocate(total)
        self.address = block.data_ptr()
        self.stores: dict[Mixer, list[Tensor]] = {mixer: [] for mixer in mixers(model)}
        for mixer, place, own_dtype, shape in places:
            self.stores[mixer].append(store := block[place].view(own_dtype).view(shape))
            store[size.slots[mixer.kind]].zero_()

    def write(self, mixer: Mixer, forest: Forest, *states: Tensor) -> list[Tensor]:
        slots = forest.window.cache_slots if mixer.window and forest.window else forest.cache_slots
        assert slots is not None
        stores = self.stores[mixer]
        for store, state in zip(stores, states, strict=True):
            ops.write_cache(store, slots, state)
        return stores

    def copy(self, kind: Kind, pairs: Sequence[tuple[int, int]]) -> None:
        """Copies slots by (source, target) `pairs`, reading all sources before any write."""
        if not pairs:
            return
        read, write = upload(list(zip(*pairs, strict=True)), self._device)
        for mixer, stores in self.stores.items():
            for store in stores if mixer.kind == kind else ():
                store.index_copy_(0, write, store.index_select(0, read))


class PrefixCache(Cache):
    """Training's cache: each mixer's keys, values or states of a shared prefix, with gradients.

    Its slots are the prefix's tokens and then the forest's. If `is_continued`, the forest is one
    more stretch of prefix, and `results` gets what the mixers leave at its end.
    """

    def __init__(self, past: Mapping[Mixer, Sequence[Tensor]], is_continued: bool = False) -> None:
        self.past, self._is_continued = past, is_continued
        self.results: dict[Mixer, Sequence[Tensor]] = {}

    def write(self, mixer: Mixer, forest: Forest, *states: Tensor) -> list[Tensor]:
        if mixer in self.past:
            whole = [torch.cat(pair) for pair in zip(self.past[mixer], states, strict=True)]
        else:
            whole = [state.contiguous() for state in states]
        self.leave(mixer, whole)
        return whole

    def leave(self, mixer: Mixer, states: Sequence[Tensor]) -> None:
        if self._is_continued:
            self.results.setdefault(mixer, states)  # a recomputed layer must not replace them
