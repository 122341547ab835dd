"""Where AdamW's two moments are kept between updates, and in how many bits."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

_BLOCK = 256  # values that share a scale
_CHUNK = 1 << 18  # values widened at a time

# A slice of the flat parameter, and its mean and square in fp32 on the parameter's device.
# What the caller leaves in them is stored when it asks for the next.
Piece = tuple[slice, Tensor, Tensor]


class Moments:
    def __init__(self, size: int, home: torch.device) -> None:
        self._values = torch.zeros(2, size, device=home)

    def tensors(self) -> dict[str, Tensor]:
        return {"mean": self._values[0], "square": self._values[1]}

    def pieces(self, device: torch.device, step: int) -> Iterator[Piece]:
        values = self._values.to(device)
        yield slice(None), values[0], values[1]
        if values is not self._values:
            self._values.copy_(values)


class ByteMoments:
    """One byte a value: the fourth root of its share of its block's largest, so small ones count.

    Rounding is random, because one step moves the square by far less than one level.
    """

    def __init__(self, size: int, home: torch.device) -> None:
        self._size = size
        blocks = -(-size // _BLOCK)
        self._means = torch.zeros(blocks, _BLOCK, dtype=torch.int8, device=home)
        self._squares = torch.zeros(blocks, _BLOCK, dtype=torch.uint8, device=home)
        self._scales = torch.zeros(2, blocks, 1, device=home)

    def tensors(self) -> dict[str, Tensor]:
        return {"means": self._means, "squares": self._squares, "scales": self._scales}

    def pieces(self, device: torch.device, step: int) -> Iterator[Piece]:
        for start in range(0, self._size, _CHUNK):
            rows = slice(start // _BLOCK, (start + _CHUNK) // _BLOCK)
            mean_scale, square_scale = self._scales[:, rows].to(device)
            mean = self._means[rows].to(device).float().div_(127)
            mean.mul_(mean.abs().pow_(3)).mul_(mean_scale)
            square = self._squares[rows].to(device).float().div_(255)
            square.square_().square_().mul_(square_scale)

            count = min(_CHUNK, self._size - start)
            yield slice(start, start + count), mean.view(-1)[:count], square.view(-1)[:count]

            noise = _noise(device)[step * 7919 % _CHUNK :][: mean.numel()].view_as(mean)
            size = mean.abs()
            scales = torch.stack([size.amax(1, True), square.amax(1, True)]).clamp_(min=1e-37)
            self._scales[:, rows].copy_(scales)
            levels = (
                size.div_(scales[0]).sqrt_().sqrt_().mul_(127).add_(noise).floor_().clamp_(max=127)
            )
            self._means[rows].copy_(levels.copysign_(mean))
            # Never down to zero: a mean over a zero square would be a huge step.
            levels = square.div_(scales[1]).sqrt_().sqrt_().mul_(255).add_(noise).floor_()
            self._squares[rows].copy_(levels.clamp_(1, 255))


@cache
def _noise(device: torch.device) -> Tensor:
    return torch.rand(2 * _CHUNK, generator=torch.Generator().manual_seed(0)).to(device)
