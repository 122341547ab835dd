"""This module implements ZeRO-1: gradients are summed, and each replica updates its own rows."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from areno.distributed.group import Group, collective
from areno.distributed.mesh import Mesh
from areno.learner.targets import Targets
from areno.nn.sharding import shards_by_parameter, sum_copies
from areno.nn.weight_sharding import fsdp_rows, held_rows, shards_of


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


def updated_rows(shape: Sequence[int], copies: Group, is_sharded: bool) -> slice:
    """Returns the rows of a parameter that this rank updates. Without FSDP, every rank updates all
    of a vector, and all of a matrix whose rows do not divide evenly."""
    is_divided = is_sharded or not (len(shape) < 2 or shape[0] % copies.size)
    return fsdp_rows(shape[0], copies) if is_divided else slice(0, shape[0])


class Zero1:
    """`Zero1` shards each parameter's update by rows, among the ranks that have a copy of it. For a
    matrix that FSDP shards, the rows are FSDP's, and so are the reduction and the gathering."""

    def __init__(self, model: nn.Module | None = None, mesh: Mesh | None = None) -> None:
        self.mesh = mesh or Mesh()
        self._shards = shards_by_parameter(model) if model and self.mesh.tp.size > 1 else {}

    def owned(self, parameter: Tensor) -> slice:
        return updated_rows(parameter.shape, self.mesh.copies, shards_of(parameter) is not None)

    def own_values(self, parameter: Tensor) -> Tensor:
        held, first = held_rows(parameter)
        owned = self.owned(parameter)
        return held[owned.start - first : owned.stop - first]

    def own_gradient(self, parameter: Tensor) -> Tensor:
        if shards_of(parameter) is None:
            return gradient_of(parameter)[self.owned(parameter)]
        return gradient_of(parameter)

    def reduce(self, parameter: Tensor) -> Tensor:
        """Reduces the owned rows' gradient, and returns this rank's part of its squared norm."""
        tp, copies, own = self.mesh.tp, self.mesh.copies, self.own_gradient(parameter)
        counts = own.new_full([len(parameter)], tp.size, dtype=torch.float64)  # ranks with each row
        for shard in (shards := self._shards.get(parameter, ())):
            if shard.cut:
                counts[shard.rows].fill_(shard.cut.copies)
        if shards_of(parameter) is None:
            sum_copies(shards, grad := gradient_of(parameter), tp)
            if len(own) == len(grad):
                copies.sum_(grad)
                counts *= copies.size
            else:
                total = torch.empty_like(own)
                with collective():
                    dist.reduce_scatter(total, [*grad.chunk(copies.size)], group=copies.handle)
                grad.zero_()
                own.copy_(total)
        # Norms are taken by row, because one fp32 sum over millions of values loses the small ones.
        norms = torch.linalg.vector_norm(own[..., None].flatten(1), dim=1).double()
        return (norms.square() / counts[self.owned(parameter)]).sum()

    def all_gather(self, parameter: Tensor) -> None:
        """Gathers the rows that each rank has updated into every rank's whole `parameter`."""
        if shards_of(parameter) is None and len(own := self.own_values(parameter)) < len(parameter):
            copies = self.mesh.copies
            with collective():
                dist.all_gather([*parameter.chunk(copies.size)], own.clone(), group=copies.handle)


def gradient_of(parameter: Tensor) -> Tensor:
    """Returns the gradient of the rows that this rank keeps. An update whose rows were all skipped
    is still an update, with a gradient of zero."""
    shards = shards_of(parameter)
    holder = parameter if shards is None else shards
    if holder.grad is None:
        holder.grad = torch.zeros_like(holder, dtype=torch.float32)
    return holder.grad if shards is None else shards.grad.to_local()
