"""AdamW's two moments, stored in fp32 or in 8 bits."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from areno.hardware.gpu_memory import pinned

_BLOCK = 256  # values that share a scale
# A chunk has few enough values to fit a CPU's cache, or enough to keep a GPU busy.
_CPU_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 23

# A chunk is a slice of the flat parameter, with its `exp_avg` and `exp_avg_sq` in fp32 on the
# parameter's device. The caller's changes are stored when the caller takes the next chunk.
MomentChunk = tuple[slice, Tensor, Tensor]


class Moments:
    def __init__(self, size: int, home: torch.device, device: torch.device) -> None:
        """Makes moments that stay at `home`, for a parameter on `device`."""
        self._values, self._device = pinned(torch.zeros(2, size, device=home), device), device

    def tensors(self) -> dict[str, Tensor]:
        """Returns `exp_avg` and `exp_avg_sq`, under the names that checkpoints have for them."""
        return {"mean": self._values[0], "square": self._values[1]}

    def chunks(self, step: int) -> Iterator[MomentChunk]:
        if self._values.device == self._device:
            yield slice(None), self._values[0], self._values[1]
            return
        for start in range(0, self._values.shape[1], _GPU_CHUNK):
            part = slice(start, start + _GPU_CHUNK)
            exp_avg, exp_avg_sq = (_fetch(values[part], self._device) for values in self._values)
            yield part, exp_avg, exp_avg_sq
            _store(self._values[0, part], exp_avg)
            _store(self._values[1, part], exp_avg_sq)


class ByteMoments:
    """Each value takes one byte: the fourth root of its ratio to the largest in its block.

    The root preserves small values. Rounding is stochastic, because one step moves `exp_avg_sq`
    by far less than one level.
    """

    def __init__(self, size: int, home: torch.device, device: torch.device) -> None:
        self._size, self._device = size, device
        blocks = -(-size // _BLOCK)
        self._exp_avg = pinned(torch.zeros(blocks, _BLOCK, dtype=torch.int8, device=home), device)
        self._exp_avg_sq = pinned(torch.zeros_like(self._exp_avg, dtype=torch.uint8), device)
        self._scales = pinned(torch.zeros(2, blocks, 1, device=home), device)

    def decoded(self) -> Tensor:
        """Returns both moments in fp32 on the host, as [2, size]."""
        values = torch.empty(2, self._size)
        for part, exp_avg, exp_avg_sq in self.chunks(0):
            values[0, part], values[1, part] = exp_avg, exp_avg_sq
        return values

    def encode(self, values: Tensor) -> None:
        for part, exp_avg, exp_avg_sq in self.chunks(0):
            exp_avg.copy_(values[0, part])
            exp_avg_sq.copy_(values[1, part])

    def tensors(self) -> dict[str, Tensor]:
        return {"means": self._exp_avg, "squares": self._exp_avg_sq, "scales": self._scales}

    def chunks(self, step: int) -> Iterator[MomentChunk]:
        device = self._device
        chunk = _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK
        for start in range(0, self._size, chunk):
            rows = slice(start // _BLOCK, (start + chunk) // _BLOCK)
            exp_avg_scale, exp_avg_sq_scale = (_fetch(each[rows], device) for each in self._scales)
            exp_avg = _fetch(self._exp_avg[rows], device).float().div_(127)
            exp_avg.mul_(exp_avg.abs().pow_(3)).mul_(exp_avg_scale)
            exp_avg_sq = _fetch(self._exp_avg_sq[rows], device).float().div_(255)
            exp_avg_sq.square_().square_().mul_(exp_avg_sq_scale)

            count = min(chunk, self._size - start)
            yield slice(start, start + count), exp_avg.view(-1)[:count], exp_avg_sq.view(-1)[:count]

            noise = _noise(device, chunk)[step * 7919 % chunk :][: exp_avg.numel()].view_as(exp_avg)
            size = exp_avg.abs()
            scales = torch.stack([size.amax(1, True), exp_avg_sq.amax(1, True)]).clamp_(min=1e-37)
            for stored, new in zip(self._scales, scales, strict=True):
                _store(stored[rows], new)
            levels = (
                size.div_(scales[0]).sqrt_().sqrt_().mul_(127).add_(noise).floor_().clamp_(max=127)
            )
            _store(self._exp_avg[rows], levels.copysign_(exp_avg))
            # `exp_avg_sq` never rounds to zero, because dividing by it would give a huge step.
            levels = exp_avg_sq.div_(scales[1]).sqrt_().sqrt_().mul_(255).add_(noise).floor_()
            _store(self._exp_avg_sq[rows], levels.clamp_(1, 255))


def _fetch(stored: Tensor, device: torch.device) -> Tensor:
    return stored.to(device, non_blocking=True)


def _store(stored: Tensor, values: Tensor) -> None:
    """Starts a copy to `stored`. A conversion on the host would have to wait for the values."""
    stored.copy_(values.to(stored.dtype), non_blocking=True)


@cache
def _noise(device: torch.device, chunk: int) -> Tensor:
    return torch.rand(2 * chunk, generator=torch.Generator().manual_seed(0)).to(device)
