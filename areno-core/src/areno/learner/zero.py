"""This module implements ZeRO-1: gradients are summed, and each replica updates its own rows."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from areno.distributed.group import Group, collective
from areno.distributed.mesh import Mesh
from areno.learner.targets import Targets
from areno.nn.sharding import ParameterShard, parameter_shards


def own_rows(rows: Sequence[Targets], dp: Group, unit_rows: int = 1) -> list[Targets]:
    """Returns this replica's rows, balanced by tokens. Rows that share a prompt stay together."""
    if dp.size == 1:
        return list(rows)
    groups: dict[tuple[int, ...], list[Targets]] = defaultdict(list)
    for start in range(0, len(rows), unit_rows):
        first = rows[start]
        groups[tuple(first.sequence.tokens[: first.indices[0]])] += rows[start : start + unit_rows]

    def tokens(prompt: tuple[int, ...]) -> int:
        return len(prompt) + sum(len(row.sequence.tokens) - len(prompt) for row in groups[prompt])

    return [row for prompt in dp.share(list(groups), tokens) for row in groups[prompt]]


class Zero1:
    """`Zero1` shards each parameter's update among the data-parallel replicas, by rows."""

    def __init__(self, model: nn.Module | None = None, mesh: Mesh | None = None) -> None:
        self.mesh = mesh or Mesh()
        self._shards: dict[Tensor, list[ParameterShard]] = defaultdict(list)
        for shard in parameter_shards(model) if model and self.mesh.tp.size > 1 else ():
            self._shards[shard.parameter].append(shard)

    def owned(self, parameter: Tensor) -> slice:
        """Returns the rows that this replica updates. Every replica updates all of a vector, and
        all of a matrix whose rows do not divide evenly."""
        dp, rows = self.mesh.dp, len(parameter)
        if parameter.ndim < 2 or rows % dp.size:
            return slice(0, rows)
        return slice(rows // dp.size * dp.rank, rows // dp.size * (dp.rank + 1))

    def reduce(self, parameter: Tensor, grad: Tensor) -> Tensor:
        """Reduces the owned rows of `grad`, and returns this rank's part of its squared norm."""
        tp, dp, owned = self.mesh.tp, self.mesh.dp, self.owned(parameter)
        copies = grad.new_full([len(grad)], tp.size, dtype=torch.float64)  # ranks that count a row
        for shard in self._shards.get(parameter, ()):
            if cut := shard.cut:
                copies[shard.rows].fill_(cut.copies)
                if cut.copies > 1:
                    shard.of(grad).copy_(cut.of(tp.added(shard.of(grad), cut)))
            elif grad.device.type != "cpu":  # atomic adds would let the ranks' copies drift apart
                tp.sum_(shard.of(grad)).div_(tp.size)
        if len(own := grad[owned]) == len(grad):
            dp.sum_(grad)
            copies *= dp.size
        else:
            total = torch.empty_like(own)
            with collective():
                dist.reduce_scatter(total, list(grad.chunk(dp.size)), group=dp.handle)
            grad.zero_()
            own.copy_(total)
        # Norms are taken by row, because one fp32 sum over millions of values loses the small ones.
        norms = torch.linalg.vector_norm(own.view(len(own), -1), dim=1).double()
        return (norms.square() / copies[owned]).sum()

    def all_gather(self, parameter: Tensor) -> None:
        """Gathers the rows that each replica has updated into every replica's `parameter`."""
        if len(own := parameter[self.owned(parameter)]) < len(parameter):
            dp = self.mesh.dp
            with collective():
                dist.all_gather(list(parameter.chunk(dp.size)), own.clone(), group=dp.handle)
