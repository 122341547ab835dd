"""This module stores AdamW's two moments between updates, in fp32 or in 8 bits."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

_BLOCK = 256  # values that share a scale
# A chunk has few enough values to fit a CPU's cache, or enough to keep a GPU busy.
_CPU_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 23

# A chunk is a slice of the flat parameter, with its `exp_avg` and `exp_avg_sq` in fp32 on the
# parameter's device. The caller's changes are stored when the caller takes the next chunk.
MomentChunk = tuple[slice, Tensor, Tensor]


class Moments:
    def __init__(self, size: int, home: torch.device) -> None:
        self._values = torch.zeros(2, size, device=home)

    def tensors(self) -> dict[str, Tensor]:
        """Returns `exp_avg` and `exp_avg_sq`, under the names that checkpoints have for them."""
        return {"mean": self._values[0], "square": self._values[1]}

    def chunks(self, device: torch.device, step: int) -> Iterator[MomentChunk]:
        if self._values.device == device:
            yield slice(None), self._values[0], self._values[1]
            return
        for start in range(0, self._values.shape[1], _GPU_CHUNK):
            part = slice(start, start + _GPU_CHUNK)
            exp_avg, exp_avg_sq = (values[part].to(device) for values in self._values)
            yield part, exp_avg, exp_avg_sq
            self._values[0, part].copy_(exp_avg)
            self._values[1, part].copy_(exp_avg_sq)


class ByteMoments:
    """Each value takes one byte: the fourth root of its ratio to the largest in its block.

    The root preserves small values. Rounding is stochastic, because one step moves `exp_avg_sq`
    by far less than one level.
    """

    def __init__(self, size: int, home: torch.device) -> None:
        self._size = size
        blocks = -(-size // _BLOCK)
        self._exp_avg = torch.zeros(blocks, _BLOCK, dtype=torch.int8, device=home)
        self._exp_avg_sq = torch.zeros(blocks, _BLOCK, dtype=torch.uint8, device=home)
        self._scales = torch.zeros(2, blocks, 1, device=home)

    def tensors(self) -> dict[str, Tensor]:
        return {"means": self._exp_avg, "squares": self._exp_avg_sq, "scales": self._scales}

    def chunks(self, device: torch.device, step: int) -> Iterator[MomentChunk]:
        chunk = _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK
        for start in range(0, self._size, chunk):
            rows = slice(start // _BLOCK, (start + chunk) // _BLOCK)
            exp_avg_scale, exp_avg_sq_scale = self._scales[:, rows].to(device)
            exp_avg = self._exp_avg[rows].to(device).float().div_(127)
            exp_avg.mul_(exp_avg.abs().pow_(3)).mul_(exp_avg_scale)
            exp_avg_sq = self._exp_avg_sq[rows].to(device).float().div_(255)
            exp_avg_sq.square_().square_().mul_(exp_avg_sq_scale)

            count = min(chunk, self._size - start)
            yield slice(start, start + count), exp_avg.view(-1)[:count], exp_avg_sq.view(-1)[:count]

            noise = _noise(device, chunk)[step * 7919 % chunk :][: exp_avg.numel()].view_as(exp_avg)
            size = exp_avg.abs()
            scales = torch.stack([size.amax(1, True), exp_avg_sq.amax(1, True)]).clamp_(min=1e-37)
            self._scales[:, rows].copy_(scales)
            levels = (
                size.div_(scales[0]).sqrt_().sqrt_().mul_(127).add_(noise).floor_().clamp_(max=127)
            )
            self._exp_avg[rows].copy_(levels.copysign_(exp_avg))
            # `exp_avg_sq` never rounds to zero, because dividing by it would give a huge step.
            levels = exp_avg_sq.div_(scales[1]).sqrt_().sqrt_().mul_(255).add_(noise).floor_()
            self._exp_avg_sq[rows].copy_(levels.clamp_(1, 255))


@cache
def _noise(device: torch.device, chunk: int) -> Tensor:
    return torch.rand(2 * chunk, generator=torch.Generator().manual_seed(0)).to(device)
