"""The short causal convolution of recurrent layers. Its state is the tail: the latest inputs."""

import torch
from torch import Tensor

from areno.internal import Fused


@Fused
def convolve(seen: Tensor, weight: Tensor) -> Tensor:
    """Mixes each channel of `seen` [segments, tail + tokens, channels] over its latest tokens, by
    `weight` [channels, tail + 1]. Returns [segments, tokens, channels]."""
    count = seen.shape[1] - weight.shape[1] + 1
    first, *others = (seen[:, lag : lag + count] * tap for lag, tap in enumerate(weight.T))
    return sum(others, first)


def with_tail(x: Tensor, tail: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the padded segments `x` after their `tail`, and the tail that they leave."""
    seen = torch.cat([tail, x], dim=1)
    latest = lengths[:, None] + torch.arange(tail.shape[1], device=x.device)
    return seen, seen.gather(1, latest[..., None].expand_as(tail))


@Fused
def convolve_step(x: Tensor, weight: Tensor, tails: Tensor, slots: Tensor) -> Tensor:
    """Convolves each token of `x` after the tail in its slot, and moves that tail on."""
    seen = torch.cat([tails.index_select(0, slots), x[:, None]], dim=1)
    tails.index_copy_(0, slots, seen[:, 1:])
    return convolve(seen, weight)[:, 0]
