"""Reduces gradients across ranks, and all-gathers the rows that each has updated (ZeRO-1)."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn

from areno.internal import Mesh, Zero1, parameter_shards
from areno.plugin import Group
from areno_distributed.collectives import collective, handle_of


class TensorParallelGradients:
    """Handles the parts of parameters that several tensor-parallel ranks hold."""

    def __init__(self, model: nn.Module, tp: Group) -> None:
        self._tp, self._shards = tp, defaultdict(list)
        for shard in parameter_shards(model) if tp.size > 1 else ():
            self._shards[shard.parameter].append(shard)

    def sum_copies(self, parameter: Tensor, grad: Tensor) -> None:
        """Completes, in place, the gradient of those parts."""
        tp = self._tp
        for shard in self._shards.get(parameter, ()):
            if (cut := shard.cut) and cut.copies > 1:
                shard.of(grad).copy_(cut.of(tp.added(shard.of(grad), cut)))
            elif not cut and not grad.is_cpu:  # atomic adds would let the copies drift apart
                tp.sum_(shard.of(grad)).div_(tp.size)

    def ranks_by_row(self, parameter: Tensor) -> Tensor:
        """Returns how many tensor-parallel ranks have each row of `parameter`."""
        counts = parameter.new_full([len(parameter)], self._tp.size, dtype=torch.float64)
        for shard in self._shards.get(parameter, ()):
            if shard.cut:
                counts[shard.rows].fill_(shard.cut.copies)
        return counts


class DistributedZero1(Zero1):
    """FSDP reduces and gathers the matrices that it shards, so those are left alone here."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        super().__init__(mesh)
        self._across_tp = TensorParallelGradients(model, mesh.tp)

    def reduce(self, parameter: Tensor) -> Tensor:
        copies, own = self.mesh.copies, self.own_gradient(parameter)
        counts = self._across_tp.ranks_by_row(parameter)
        if not self.is_sharded(parameter):
            grad = parameter.grad
            assert grad is not None
            self._across_tp.sum_copies(parameter, grad)
            if len(own) == len(grad):
                copies.sum_(grad)
                counts *= copies.size
            else:
                total = torch.empty_like(own)
                with collective():
                    dist.reduce_scatter(total, [*grad.chunk(copies.size)], group=handle_of(copies))
                grad.zero_()
                own.copy_(total)
        return (self.squared_norms(parameter) / counts[self.owned(parameter)]).sum()

    def all_gather(self, parameter: Tensor) -> None:
        if self.is_sharded(parameter):
            return
        copies, own = self.mesh.copies, self.own_values(parameter)
        if len(own) < len(parameter):
            parts = [*parameter.chunk(copies.size)]
            with collective():
                dist.all_gather(parts, own.clone(), group=handle_of(copies))
