"""In training, a micro-batch may continue a prefix whose keys, values and states are at hand."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from areno.batch.forest import Forest
from areno.nn.cache import Cache, Mixer


class PrefixCache(Cache):
    """A `PrefixCache` gives each mixer what it made of the prefix, with gradients.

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
