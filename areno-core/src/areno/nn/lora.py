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
        self.scale, self.part_count = scale, len(out_sizes)
        self.down = nn.Parameter(torch.zeros(rank, in_size))
        self.up = nn.Parameter(torch.zeros(sum(out_sizes), rank))

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(ops.linear(x, self.down) * self.scale, self.up)


class Adapters(nn.ModuleDict):
    """`Adapters` holds a `Linear`'s adapters, keyed by the first fused part that each covers."""

    enabled = True

    def add_to(self, y: Tensor, x: Tensor, out_sizes: tuple[int, ...]) -> Tensor:
        if not self.enabled:
            return y
        parts = list(y.split_with_sizes(out_sizes, dim=1))
        for index, adapter in self.items():
            assert isinstance(adapter, LowRank)
            own = slice(int(index), int(index) + adapter.part_count)
            extra = adapter(x).split_with_sizes(out_sizes[own], dim=1)
            parts[own] = map(torch.add, parts[own], extra)
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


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
