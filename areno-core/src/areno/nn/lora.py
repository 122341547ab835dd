"""This module implements LoRA adapters. Training never merges them, so the base weights never
change and the sampler sees each update as soon as it is made."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from areno import ops


class LowRank(nn.Module):
    def __init__(self, in_size: int, out_sizes: tuple[int, ...], rank: int, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.down = nn.Parameter(torch.zeros(rank, in_size))
        self.up = nn.Parameter(torch.zeros(sum(out_sizes), rank))


class Adapters(nn.ModuleDict):
    """`Adapters` holds a `Linear`'s adapters, keyed by the first fused part that each covers."""

    enabled = True

    def add_to(self, y: Tensor, x: Tensor, out_sizes: tuple[int, ...]) -> Tensor:
        if not self.enabled:
            return y
        terms = []
        for index, adapter in self.items():
            assert isinstance(adapter, LowRank)
            first = sum(out_sizes[: int(index)])
            terms.append(ops.LowRankTerm(first, adapter.down, adapter.up, adapter.scale))
        return ops.add_low_rank(y, x, sorted(terms, key=lambda term: term.first))


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    every = [module for module in model.modules() if isinstance(module, Adapters)]
    try:
        for adapters in every:
            adapters.enabled = False
        yield
    finally:
        for adapters in every:
            adapters.enabled = True
