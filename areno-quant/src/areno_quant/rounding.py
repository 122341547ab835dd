"""The arithmetic of the integer formats in plain PyTorch, which the kernels are held to.

A rotation spreads each outlier over many values, so that one scale serves a whole row. The scale
also keeps each group's norm within a limit, so that a group's products sum in 16 bits on AVX2.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.internal import Lookup

SPAN = 2048  # a token has one scale for this many inputs, and no rotation is wider
UNIT = 64  # rows are padded to a multiple of this many values
_STRIDE = 32  # a group takes two neighbours from each of several such strides
_DEVIATION, _LARGEST = 17, 80  # of a row that is to have 4 bits, in the codebooks' units


class Grouping(NamedTuple):
    strides: int
    norm_limit: float  # rounding adds at most 2 to it


WEIGHTS, INPUTS = Grouping(8, 224), Grouping(8, 142)  # 226 * 144 < 2**15
GRADIENTS = Grouping(4, 89)  # a column of weights has no limit: 127 * sqrt(8) * 91 < 2**15


@cache
def signs(width: int) -> Tensor:
    """Returns fixed random signs, without which a rotation gathers a row's mean into one value."""
    bits = [(index * 0x9E3779B1 % 2**32) ** 2 >> 31 & 1 for index in range(1, width + 1)]
    return torch.tensor([1.0 - 2 * bit for bit in bits], device="cpu")


@cache
def codebooks() -> Tensor:
    """Returns 64 sets of 16 codes, denser near 0: one for each of 8 lowest and 8 highest values.
    No value is past 56, so any 16 are within the weights' norm limit."""
    ends = [1.5 * (3.1 / 1.5) ** (step / 7) for step in range(8)]
    places = [(2 * index - 15) / 15 for index in range(16)]
    curve = [0.75 * place + 0.25 * place**3 for place in places]
    books = [
        [128 + round(_DEVIATION * level * (high if level > 0 else low)) for level in curve]
        for low in ends
        for high in ends
    ]
    return torch.tensor(books, dtype=torch.uint8, device="cpu")


def hadamard(x: Tensor, size: int) -> Tensor:
    """Applies the unnormalised Hadamard transform to each `size` values of the last dimension."""
    for distance in (1 << power for power in range(int(math.log2(size)))):
        low, high = x.unflatten(-1, (-1, 2, distance)).unbind(-2)
        x = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    return x


def round_operand(a: Tensor, grouping: Grouping) -> tuple[Tensor, Tensor]:
    """Rounds one span of each token. Returns the integers and their scales [tokens, 1]. Two
    neighbours are at most 128 together, since AVX2 would saturate past that."""
    pairs = _padded(a, 2).abs().unflatten(-1, (-1, 2)).sum(-1)
    factor = _factor(a, pairs.amax(-1, keepdim=True), grouping)
    return (a * factor).round(), _inverse(factor)


@Lookup
def integer_encode(
    weight: Tensor, factors: Tensor, rotation: int, books: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales of `weight` [rows, in], in 4 bits if there are `books`."""
    rows = hadamard(weight.float() * factors, rotation)
    top = rows.abs().amax(-1, keepdim=True)
    if books is None:
        factor = _factor(rows, top, WEIGHTS)
        codes = (_padded(rows * factor, UNIT).round() + 128).to(torch.uint8)
    else:
        deviation = rows.square().mean(-1, keepdim=True).sqrt()
        factor = (_LARGEST / top).minimum(_DEVIATION / deviation).masked_fill(top < 1e-15, 0)
        bins = _padded(rows * (2 * factor), UNIT).nan_to_num().clamp(-127, 127).round().long() + 128
        codes = torch.cat([_nibbles(part, books) for part in bins.split(64)])
    return codes, _inverse(factor * rotation)


def integers(codes: Tensor, books: Tensor | None) -> Tensor:
    """Returns the padded rows of integers that `codes` [..., bytes] stand for, as floats."""
    if books is not None:
        units = codes.shape[-1] // 34
        both, chosen = codes.long().split_with_sizes([32 * units, 2 * units], -1)
        both = both.unflatten(-1, (units, 1, 32))
        entries = torch.cat([both & 15, both >> 4], dim=-2)
        codes = books[chosen.unflatten(-1, (units, 2, 1)), entries].flatten(-3)
    return codes.float() - 128


def _nibbles(bins: Tensor, books: Tensor) -> Tensor:
    """Gives each 32 values the codebook that fits them best. A bin is half of a codebook's unit."""
    distances = (2 * books.long()[:, None] - 128 - torch.arange(256)[:, None]).abs()
    least, nearest = distances.min(-1)  # [books, bins]
    blocks = bins.unflatten(-1, (-1, 2, 32))
    chosen = least.square().clamp(max=2047).int().T[blocks].sum(-2).argmin(-1)
    low, high = nearest[chosen[..., None], blocks].unbind(-2)
    return torch.cat([(low | high << 4).flatten(1), chosen.flatten(1)], dim=1).to(torch.uint8)


def _factor(x: Tensor, top: Tensor, grouping: Grouping) -> Tensor:
    factor = torch.full_like(top, 127) / top
    scaled = _padded(x * factor, grouping.strides * _STRIDE)
    squares = sum(scaled.unflatten(-1, (-1, grouping.strides, _STRIDE // 2, 2)).square().unbind(-3))
    assert isinstance(squares, Tensor)
    norm = squares.sum(-1).flatten(-2).amax(-1, keepdim=True)
    norm = norm.double().sqrt().float()  # torch's fp32 root is not always correctly rounded
    within = (torch.full_like(norm, grouping.norm_limit) / norm).clamp(max=1)
    return (factor * within).masked_fill(top < 1e-30, 0)


def _inverse(factor: Tensor) -> Tensor:
    return (1 / factor).masked_fill(factor == 0, 0)


def _padded(x: Tensor, unit: int) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % unit))
