"""This module implements context parallelism, as in DeepSpeed-Ulysses (Jacobs et al., 2023).

Each rank takes an equal stretch of a forest's tokens. Around a mixer the ranks exchange tokens for
heads, so that each sees the whole forest, with its shared prefixes, for some of the heads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from areno.batch.forest import Forest
from areno.distributed.group import Group, collective
from areno.hardware.device import Placement, upload
from areno.hardware.memory import trim_heap


def own_stretch(count: int, cp: Group) -> Tensor:
    """Returns this rank's indices into `count` tokens. The last token repeats as padding."""
    each = -(-count // cp.size)
    return torch.arange(each * cp.rank, each * (cp.rank + 1)).clamp(max=count - 1)


def joined(own: Tensor, count: int, cp: Group, is_partial: bool) -> Tensor:
    """Gathers the ranks' stretches into [count, ...]. If each rank goes on to compute only a part
    of the gradient, the parts are summed. Otherwise each has all of it."""
    return own if cp.size == 1 else _Join.apply(own, cp, is_partial)[:count]


def shared(whole: Forest, cp: Group, earlier: Sequence[int], placement: Placement) -> Forest:
    """Returns this rank's stretch of `whole`, which continues prefixes of the `earlier` lengths."""
    if cp.size == 1:
        return whole
    own = own_stretch(len(whole), cp)
    first = len(own) * cp.rank
    return replace(
        whole,
        tokens=whole.tokens[own],
        positions=whole.positions[own],
        coordinates=None if whole.coordinates is None else whole.coordinates[own],
        marks=[(at - first, token) for at, token in whole.marks if 0 <= at - first < len(own)],
        share=TokenShare(cp, whole.on(placement), (*earlier, len(whole))),
    )


@dataclass(frozen=True)
class TokenShare:
    """A tensor's second dimension has `heads` equal parts, which the ranks divide as evenly as they
    can. With fewer heads than ranks, the other ranks get heads of zeros."""

    cp: Group
    whole: Forest
    lengths: tuple[int, ...]  # of each prefix that the forest continues, and then of the forest
    _orders: dict[tuple[int, ...], Tensor] = field(default_factory=dict, compare=False)

    def to_heads(self, x: Tensor, heads: int, with_prefixes: bool = False) -> Tensor:
        """Turns [own tokens, all heads, ...] into [all tokens, own heads, ...]."""
        parts = self._parts(x, heads, dim=1)
        own = parts[self.cp.rank]
        sizes = [part.numel() for part in parts], [own.numel()] * self.cp.size
        received = _Exchange.apply(torch.cat([part.flatten() for part in parts]), *sizes, self.cp)
        order = self._order(self.lengths if with_prefixes else self.lengths[-1:], x.device)
        return received.view(-1, *own.shape[1:]).index_select(0, order)

    def to_tokens(self, y: Tensor, heads: int) -> Tensor:
        """Turns [the forest's tokens, own heads, ...] into [own tokens, all heads, ...]."""
        counts, each = self._counts(heads), -(-len(y) // self.cp.size)
        width, inner = y.shape[1] // counts[self.cp.rank], y.shape[2:]
        padded = torch.cat([y, y.new_zeros(each * self.cp.size - len(y), *y.shape[1:])])
        sent = [padded.numel() // self.cp.size] * self.cp.size
        sizes = [each * count * width * math.prod(inner) for count in counts]
        parts = _Exchange.apply(padded.flatten(), sent, sizes, self.cp).split(sizes)
        return torch.cat([part.view(each, -1, *inner) for part in parts], 1)[:, : heads * width]

    def own_heads(self, weight: Tensor, heads: int) -> Tensor:
        """Returns this rank's rows of a `weight` whose first dimension has `heads` parts."""
        return self._parts(weight, heads, dim=0)[self.cp.rank]

    def _counts(self, heads: int) -> list[int]:
        size = self.cp.size
        return [max(1, heads // size + (rank < heads % size)) for rank in range(size)]

    def _parts(self, x: Tensor, heads: int, dim: int) -> Sequence[Tensor]:
        width = x.shape[dim] // heads
        blanks = [torch.zeros_like(x.narrow(dim, 0, width)) for _ in range(self.cp.size - heads)]
        padded = torch.cat([x, *blanks], dim) if blanks else x
        return padded.split_with_sizes([count * width for count in self._counts(heads)], dim)

    def _order(self, lengths: tuple[int, ...], device: torch.device) -> Tensor:
        """Returns where each token arrives, when every rank sends its stretch of each length."""
        if lengths not in self._orders:
            stretches = [-(-length // self.cp.size) for length in lengths]
            places = torch.arange(self.cp.size * sum(stretches)).view(self.cp.size, -1)
            pairs = zip(places.split_with_sizes(stretches, 1), lengths, strict=True)
            self._orders[lengths] = upload(torch.cat([p.flatten()[:n] for p, n in pairs]), device)
        return self._orders[lengths]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, sent: list[int], received: list[int], cp: Group) -> Tensor:
        ctx.reverse = received, sent, cp
        output = flat.new_empty(sum(received))
        with collective():
            dist.all_to_all_single(output, flat.contiguous(), received, sent, cp.handle)
        if flat.is_cpu:  # the copies around an exchange leave holes between the saved activations
            trim_heap()
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(grad, *ctx.reverse), None, None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, cp: Group, is_partial: bool) -> Tensor:
        ctx.cp, ctx.is_partial = cp, is_partial
        return cp.stack(own).flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        parts = grad.contiguous().chunk(ctx.cp.size)
        if not ctx.is_partial:
            return parts[ctx.cp.rank], None, None
        with collective():
            dist.reduce_scatter(own := torch.empty_like(parts[0]), [*parts], group=ctx.cp.handle)
        return own, None, None
