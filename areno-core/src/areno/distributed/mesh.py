"""A mesh holds the process groups that one rank belongs to, along the axes of a `DeviceMesh`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from areno.base.config import ParallelConfig
from areno.distributed.group import ALONE, Group

# A rank may wait any length of time for its next command. Heartbeats find the stuck ranks.
COLLECTIVE_TIMEOUT = timedelta(days=30)
# Commands and other objects stay on Gloo, where waiting for them keeps no GPU busy.
BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}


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
    def join(cls, parallel: ParallelConfig, device_type: str) -> "Mesh":
        """Creates the process groups and returns this rank's mesh. Every rank must call this."""
        width, rank = parallel.tp_size, dist.get_rank()
        axes: dict[str, Any] = {}
        for ranks in parallel.process_groups:
            context = parallel.cp_size if ranks == parallel.trainers else 1
            axes |= _axes(device_type, ranks, dp=-1, cp=context, tp=width)
            if context > 1:
                flat = _axes(device_type, ranks, copies=-1, others=width)
                axes |= {"copies": flat["copies"]} if flat else {}
        axes.setdefault("copies", axes["dp"])
        shards = range(width if parallel.rollout_devices else 0)
        relays = ([*parallel.samplers[start::width], parallel.trainers[start]] for start in shards)
        trains = rank in parallel.trainers
        return cls(
            tp=_group(axes["tp"]),
            cp=_group(axes["cp"]),
            dp=_group(axes["dp"]),
            copies=_group(axes["copies"]),
            process_group=own_group(parallel.process_groups, BACKENDS[device_type]),
            trains=trains,
            relay=own_group(relays, BACKENDS[device_type]),
            fsdp=axes["copies"] if parallel.shards_weights and trains else None,
        )

    @classmethod
    def planned(cls, parallel: ParallelConfig) -> "Mesh":
        """Returns a mesh with sizes only, to work out a rank's shapes before the ranks start."""
        sizes = parallel.tp_size, parallel.cp_size, parallel.replicas, parallel.copies
        return cls(*map(Group, sizes))  # type: ignore[arg-type]

    @property
    def trains_in_lockstep(self) -> bool:
        """Returns whether other ranks wait for this one in the middle of a micro-batch."""
        return self.tp.size > 1 or self.cp.size > 1 or self.fsdp is not None


def _axes(device_type: str, ranks: range, **sizes: int) -> dict[str, DeviceMesh]:
    """Lays `ranks` out on named axes, as every rank must. Only those ranks get the axes back."""
    grid = torch.tensor(ranks).view(*sizes.values())
    backends: Any = ((BACKENDS[device_type], None),) * grid.ndim
    mesh = DeviceMesh(device_type, grid, mesh_dim_names=(*sizes,), backend_override=backends)
    return {name: mesh[name] for name in sizes} if dist.get_rank() in ranks else {}


def _group(axis: DeviceMesh) -> Group:
    if axis.size() == 1:
        return ALONE
    (handle := axis.get_group()).set_timeout(COLLECTIVE_TIMEOUT)
    return Group(axis.size(), axis.get_local_rank(), handle)


def own_group(every: Iterable[Sequence[int]], backend: str = "gloo") -> Group:
    """Makes each group, as every rank must, and returns the one that this rank is in."""
    own = ALONE
    for ranks in (list(ranks) for ranks in every if len(ranks) > 1):
        handle = dist.new_group(ranks, timeout=COLLECTIVE_TIMEOUT, backend=backend)
        if dist.get_rank() in ranks:
            own = Group(len(ranks), ranks.index(dist.get_rank()), handle)
    return own
