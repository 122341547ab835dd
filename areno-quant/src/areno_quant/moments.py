"""AdamW's moments in 8 bits, for --adam-8bit."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from areno.internal import Moments, ParameterShard, Piece, overlap, parameter_shards, pinned
from areno.plugin import Group
from areno_quant.moment_layouts import ByteLayout

_BLOCK = 256  # values that share a scale
_CPU_CHUNK = 1 << 18  # few enough values to fit a CPU's cache
_HOST = torch.device("cpu")


class ByteMoments(Moments):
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

    def pieces(self, name: str, shard: ParameterShard, learner: Any) -> dict[str, Piece]:
        layout = ByteLayout.of(learner, shard.parameter)
        return {layout.key(name, kind): Piece.all_of(each) for kind, each in self.tensors().items()}

    @staticmethod
    def convert_saved(*arguments: Any) -> Iterator[str]:
        return _convert_saved(*arguments)

    def chunks(self, step: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        device = self._device
        chunk = _CPU_CHUNK if device.type == "cpu" else self.GPU_CHUNK
        for start in range(0, self._size, chunk):
            rows = slice(start // _BLOCK, (start + chunk) // _BLOCK)
            exp_avg_scale, exp_avg_sq_scale = (
                self.fetch(each[rows], device) for each in self._scales
            )
            exp_avg = self.fetch(self._exp_avg[rows], device).float().div_(127)
            exp_avg.mul_(exp_avg.abs().pow_(3)).mul_(exp_avg_scale)
            exp_avg_sq = self.fetch(self._exp_avg_sq[rows], device).float().div_(255)
            exp_avg_sq.square_().square_().mul_(exp_avg_sq_scale)

            count = min(chunk, self._size - start)
            yield slice(start, start + count), exp_avg.view(-1)[:count], exp_avg_sq.view(-1)[:count]

            noise = _noise(device, chunk)[step * 7919 % chunk :][: exp_avg.numel()].view_as(exp_avg)
            size = exp_avg.abs()
            scales = torch.stack([size.amax(1, True), exp_avg_sq.amax(1, True)]).clamp_(min=1e-37)
            for stored, new in zip(self._scales, scales, strict=True):
                self.store(stored[rows], new)
            levels = (
                size.div_(scales[0]).sqrt_().sqrt_().mul_(127).add_(noise).floor_().clamp_(max=127)
            )
            self.store(self._exp_avg[rows], levels.copysign_(exp_avg))
            # `exp_avg_sq` never rounds to zero, because dividing by it would give a huge step.
            levels = exp_avg_sq.div_(scales[1]).sqrt_().sqrt_().mul_(255).add_(noise).floor_()
            self.store(self._exp_avg_sq[rows], levels.clamp_(1, 255))


@cache
def _noise(device: torch.device, chunk: int) -> Tensor:
    return torch.rand(2 * chunk, generator=torch.Generator().manual_seed(0)).to(device)


def _convert_saved(
    learners: Mapping[str, Any],
    keys: Iterable[str],
    read: Callable[[str, Piece], None],
    skeleton: Callable[[str, Group], nn.Module],
) -> Iterator[str]:
    """Loads the 8-bit moments that another layout saved, and yields the keys that they fill."""
    saved = ByteLayout.all_in(keys)

    def read_blocks(name: str, layout: ByteLayout, tensors: dict[str, Tensor]) -> None:
        for kind, tensor in tensors.items():
            read(layout.key(name, kind), Piece.all_of(tensor))

    parts_at = cache(lambda role, tp: _parts_by_name(role, skeleton(role, tp)))
    for role, learner in learners.items():
        for name, parts in _parts_by_name(role, learner.model).items():
            moments = learner.optimizer.moments.get(parameter := parts[0].parameter)
            own, others = ByteLayout.of(learner, parameter), saved.get(name, [])
            if isinstance(moments, ByteMoments) and others and own not in others:
                theirs = {other: parts_at(role, other.tp)[name] for other in others}
                _convert(moments, (own, parts), theirs, partial(read_blocks, name))
                yield from (own.key(name, k) for k, t in moments.tensors().items() if t.numel())


def _parts_by_name(role: str, model: nn.Module) -> dict[str, list[ParameterShard]]:
    found = defaultdict(list)
    for shard in parameter_shards(model):
        found[f"{role}.{shard.path}.{shard.leaf}"].append(shard)
    return found


def _convert(
    moments: ByteMoments,
    own: tuple[ByteLayout, Sequence[ParameterShard]],
    saved: Mapping[ByteLayout, Sequence[ParameterShard]],
    read: Callable[[ByteLayout, dict[str, Tensor]], None],
) -> None:
    """Decodes each saved rank's moments, cuts them to this rank's rows and encodes them again,
    which rounds them once more. Each layout comes with its rank's parts of the fused parameter."""
    layout, parts = own
    values, first = layout.blank(parts[0].parameter)
    for other, its_parts in saved.items():
        shapes, its_first = other.blank(its_parts[0].parameter, "meta")
        overlaps = []
        for part, its_part in zip(parts, its_parts, strict=True):
            boxes = part.within(values[0], first), its_part.within(shapes[0], its_first)
            if common := overlap(*((box.shape, offsets) for box, offsets in boxes)):
                overlaps.append((part, its_part, common))
        if overlaps:
            stored = ByteMoments(shapes[0].numel(), _HOST, _HOST)
            read(other, stored.tensors())
            for mine, theirs in zip(values, stored.decoded().view(shapes.shape), strict=True):
                for part, its_part, (here, there) in overlaps:
                    part.within(mine, first)[0][here] = its_part.within(theirs, its_first)[0][there]
    moments.encode(values.flatten(1))
