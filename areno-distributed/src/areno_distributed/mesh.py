"""Creates a rank's process groups, along the axes of a `DeviceMesh`."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from areno.internal import ArenoConfig, Mesh
from areno.plugin import Group
from areno_distributed.collectives import ProcessGroup, handle_of

# A rank may wait any length of time for its next command. Heartbeats find the stuck ranks.
COLLECTIVE_TIMEOUT = timedelta(days=30)
# A rank that hangs in NCCL still has a heartbeat. Every open-ended wait is on Gloo: for a command,
# for another replica's micro-batches, or for a disk. So a healthy NCCL call waits for one pass.
_LEAST_NCCL_TIMEOUT = timedelta(minutes=30)
# Commands and other objects stay on Gloo, where waiting for them keeps no GPU busy.
BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}


def join_mesh(parallel: ArenoConfig, device_type: str) -> Mesh:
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
    mesh = Mesh(
        tp=_group(axes["tp"]),
        cp=_group(axes["cp"]),
        dp=_group(axes["dp"]),
        copies=_group(axes["copies"]),
        process_group=own_group(parallel.process_groups, BACKENDS[device_type]),
        trains=trains,
        relay=own_group(relays, BACKENDS[device_type]),
        fsdp=axes["copies"] if parallel.shards_weights and trains else None,
    )
    timeout = max(_LEAST_NCCL_TIMEOUT, timedelta(seconds=parallel.worker_timeout_s))
    for group in (mesh.tp, mesh.cp, mesh.dp, mesh.copies, mesh.process_group, mesh.relay):
        if device_type == "cuda" and group.size > 1:  # the group's own setter would reach Gloo too
            handle_of(group)._get_backend(torch.device("cuda")).set_timeout(timeout)
    return mesh


def _axes(device_type: str, ranks: range, **sizes: int) -> dict[str, DeviceMesh]:
    """Lays `ranks` out on named axes, as every rank must. Only those ranks get the axes back."""
    grid = torch.tensor(ranks).view(*sizes.values())
    backends: Any = ((BACKENDS[device_type], None),) * grid.ndim
    mesh = DeviceMesh(device_type, grid, mesh_dim_names=(*sizes,), backend_override=backends)
    return {name: mesh[name] for name in sizes} if dist.get_rank() in ranks else {}


def _group(axis: DeviceMesh) -> Group:
    if axis.size() == 1:
        return Group()
    (handle := axis.get_group()).set_timeout(COLLECTIVE_TIMEOUT)
    return ProcessGroup(axis.size(), axis.get_local_rank(), handle)


def own_group(every: Iterable[Sequence[int]], backend: str = "gloo") -> Group:
    """Makes each group, as every rank must, and returns the one that this rank is in."""
    own = Group()
    for ranks in (list(ranks) for ranks in every if len(ranks) > 1):
        handle = dist.new_group(ranks, timeout=COLLECTIVE_TIMEOUT, backend=backend)
        if dist.get_rank() in ranks:
            own = ProcessGroup(len(ranks), ranks.index(dist.get_rank()), handle)
    return own
