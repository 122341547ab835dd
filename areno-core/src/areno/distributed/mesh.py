"""The process groups that one rank belongs to."""

from dataclasses import dataclass

from torch.distributed.device_mesh import DeviceMesh

from areno.base.config import ParallelConfig
from areno.distributed.group import ALONE, Group


@dataclass(frozen=True)
class Mesh:
    tp: Group = ALONE  # the ranks that hold one copy of the model between them
    cp: Group = ALONE  # the ranks that divide a forest's tokens in training
    dp: Group = ALONE  # the ranks that divide an update's rows
    copies: Group = ALONE  # the ranks that have the same tensor-parallel shard: dp times cp
    process_group: Group = ALONE  # all the ranks that sample, or train, as this one does
    trains: bool = True
    # With separate rollout ranks, this has the samplers of this shard, then a rank that trains it.
    relay: Group = ALONE
    fsdp: DeviceMesh | None = None  # the axis of `copies`, if the weights are sharded along it

    @classmethod
    def planned(cls, parallel: ParallelConfig) -> "Mesh":
        """Returns a mesh with sizes only, to work out a rank's shapes before the ranks start."""
        sizes = parallel.tp_size, parallel.cp_size, parallel.replicas, parallel.copies
        return cls(*map(Group, sizes))  # type: ignore[arg-type]

    @property
    def trains_in_lockstep(self) -> bool:
        """Returns whether other ranks wait for this one in the middle of a micro-batch."""
        return self.tp.size > 1 or self.cp.size > 1 or self.fsdp is not None
