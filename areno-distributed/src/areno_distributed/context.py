"""Context parallelism, as in DeepSpeed-Ulysses (Jacobs et al., 2023).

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

from areno.internal import Placement, trim_heap, upload
from areno.plugin import Forest, Group, attend
from areno_distributed.collectives import collective, handle_of


def own_share(whole: Forest, cp: Group, earlier: Sequence[int], placement: Placement) -> Forest:
    """Returns this rank's stretch of `whole`, which continues prefixes of the `earlier` lengths."""
    own = cp.stretch(len(whole))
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

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int | None,
        whole_images: bool,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Runs `areno.plugin.attend` over the whole forest, on this rank's heads."""
        # A key's head stays with its queries' heads, and is repeated if ranks would have none.
        group = q.shape[1] // k.shape[1]
        enough = (n for n in range(1, group) if not group % n and k.shape[1] * n >= self.cp.size)
        repeats = next(enough, group)
        heads = k.shape[1] * repeats
        k, v = (self.to_heads(x.repeat_interleave(repeats, 1), heads, True) for x in (k, v))
        sinks = None if sinks is None else self.own_heads(sinks, heads)
        settings = self.whole, scale, window, whole_images
        mixed = attend(self.to_heads(q, heads), k, v, *settings, cap=cap, sinks=sinks)
        return self.to_tokens(mixed, heads)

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
            dist.all_to_all_single(output, flat.contiguous(), received, sent, handle_of(cp))
        if flat.is_cpu:  # the copies around an exchange leave holes between the saved activations
            trim_heap()
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(grad, *ctx.reverse), None, None, None
