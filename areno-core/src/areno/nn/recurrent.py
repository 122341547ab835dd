"""Mixers that carry a state from token to token. A segment starts from its parent's last state."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from areno import ops
from areno.forest import Forest
from areno.nn.cache import Cache, Mixer
from areno.nn.sharding import shrink
from areno.parallel.group import Group

# (inputs [segments, tokens, ...] padded with zeros, lengths, states) -> (outputs, last states)
Scan = Callable[[Sequence[Tensor], Tensor, Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]


def scan_forest(
    mixer: Mixer, scan: Scan, inputs: Sequence[Tensor], forest: Forest, cache: Cache | None
) -> Tensor:
    """Runs `scan` over the segments, parents first. `inputs` and the result are [tokens, ...]."""
    blank = [inputs[0].new_zeros(shape) for shape in mixer.cached_shapes]
    stores, edges = cache.stores[mixer] if cache else [], forest.visibility.token_offsets
    padded = [torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in inputs]
    ends: dict[int, Sequence[Tensor]] = {}
    places, outputs = [], []

    def start_of(segment: int) -> Sequence[Tensor]:
        if cache:
            slot = forest.states[segment][0]
            return blank if slot is None else [store[slot] for store in stores]
        parent = forest.parents[segment]
        return blank if parent is None else ends[parent]

    for wave in _waves(forest):
        firsts, lengths = edges[wave], edges.diff()[wave]
        steps = torch.arange(int(lengths.max()))
        is_real = steps < lengths[:, None]
        tokens = torch.where(is_real, firsts[:, None] + steps, len(forest))
        starts = [torch.stack(each) for each in zip(*map(start_of, wave), strict=True)]
        output, states = scan([x[tokens] for x in padded], lengths, starts)
        ends |= zip(wave, zip(*(state.unbind() for state in states), strict=True), strict=True)
        places.append(tokens[is_real])
        outputs.append(output[is_real])
    # Only now: a slot that one segment ends in may be the one that another started from.
    for segment, (_, slots) in enumerate(forest.states):
        for store, state in zip(stores, ends[segment], strict=True):
            store[list(slots)] = state
    return torch.cat(outputs)[torch.cat(places).argsort()]


def _waves(forest: Forest) -> Iterator[list[int]]:
    """Segments that can run together: as deep as each other, and within a factor 2 in length."""
    depths: list[int] = []
    waves = defaultdict(list)
    for segment, length in enumerate(forest.visibility.token_offsets.diff().tolist()):
        parent = forest.parents[segment]
        depths.append(0 if parent is None else depths[parent] + 1)
        waves[depths[-1], length.bit_length()].append(segment)
    return (waves[key] for key in sorted(waves))


class DeltaMixer(Mixer):
    """A short causal convolution, then the gated delta rule. A family adds its projections."""

    is_recurrent = True

    def __init__(
        self, key_heads: int, value_heads: int, key_dim: int, value_dim: int, kernel: int
    ) -> None:
        super().__init__()
        self.key_dim, self.value_dim = key_dim, value_dim
        # The widths of q, k and v.
        self.sizes = key_heads * key_dim, key_heads * key_dim, value_heads * value_dim
        self.conv = nn.Module()
        self.conv.weight = nn.Parameter(torch.empty(sum(self.sizes), 1, kernel))
        self._kernel = kernel
        self._settle()

    def can_split(self, ranks: int) -> bool:
        return not self.sizes[0] // self.key_dim % ranks

    def split(self, tp: Group) -> None:
        cuts = [tp.cut(size) for size in self.sizes]
        shrink(self.conv, "weight", *cuts)
        self.sizes = cuts[0].size, cuts[1].size, cuts[2].size
        self._settle()

    def mix(
        self, qkv: Tensor, log_decay: Tensor, beta: Tensor, forest: Forest, cache: Cache | None
    ) -> Tensor:
        """[tokens, q + k + v], [tokens, heads, key or 1], [tokens, heads] -> [..., value]."""
        return scan_forest(self, self._scan, (qkv, log_decay, beta[..., None]), forest, cache)

    def _settle(self) -> None:
        vars(self.conv)["out_sizes"] = self.sizes
        matrix = self.sizes[2] // self.value_dim, self.key_dim, self.value_dim
        self.cached_shapes = (self._kernel - 1, sum(self.sizes)), matrix

    def _scan(
        self, inputs: Sequence[Tensor], lengths: Tensor, states: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        (qkv, log_decay, beta), (tail, matrix) = inputs, states
        seen, taps = torch.cat([tail, qkv], dim=1), self.conv.get_parameter("weight")[:, 0]
        tail = seen[
            torch.arange(len(seen))[:, None], lengths[:, None] + torch.arange(self._kernel - 1)
        ]
        mixed = F.silu((seen.unfold(1, self._kernel, 1) * taps).sum(-1))
        q, k, v = mixed.split(list(self.sizes), dim=2)
        v = v.unflatten(2, (-1, self.value_dim))
        q, k = (self._unit(x.unflatten(2, (-1, self.key_dim)), v.shape[2]) for x in (q, k))
        by_head = (x.transpose(1, 2) for x in (q * self.key_dim**-0.5, k, v, log_decay, beta))
        q, k, v, log_decay, beta = by_head
        output, matrix = ops.delta_rule(q, k, v, log_decay, beta, matrix)
        return output.transpose(1, 2), (tail, matrix)

    @staticmethod
    def _unit(x: Tensor, heads: int) -> Tensor:
        """Of length one, and repeated for the value heads that share each."""
        x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return x.repeat_interleave(heads // x.shape[2], dim=2)
