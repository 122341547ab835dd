"""Sets up generation on several replicas, and keeps their weights current."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from areno.internal import Engine, Worker
from areno.plugin import Group
from areno_distributed.collectives import collective, handle_of
from areno_distributed.replica import Replica
from areno_distributed.router import Router
from areno_distributed.rpc import broadcast_command, pickled
from areno_distributed.worker_group import DistributedWorkerGroup

_BUCKET_FLOATS = 16 << 20


def open_router(
    workers: DistributedWorkerGroup[Worker],
    replicas: int,
    new_engine: Callable[..., Engine],
    check_sampling_fits: Callable[[], None],
) -> Engine:
    """Gives each replica an engine, and returns rank 0's, which routes requests to the others.
    `new_engine` is `Worker.new_engine` with its keyword arguments bound."""
    workers.on_samplers(open_replica, new_engine)
    gathered_at = -1

    def before_step() -> None:
        """Makes FSDP's weights whole, if any command may have released them."""
        nonlocal gathered_at
        if workers.local.mesh.fsdp and gathered_at != workers.commands_sent:
            check_sampling_fits()
            workers.on_samplers(gather_weights)
            gathered_at = workers.commands_sent

    build = partial(Router, replicas, workers)
    router = new_engine(workers.local, workers.on_own_replica, build)
    assert isinstance(router, Router)
    router.before_step = before_step
    return router


def open_replica(worker: Worker, new_engine: Callable[..., Engine]) -> None:
    if worker.mesh.copies.rank and not worker.mesh.tp.rank:
        worker.replica = Replica(new_engine(worker, partial(_on_own_replica, worker)))


def _on_own_replica(leader: Worker, method: Callable[..., Any], *args: Any) -> Any:
    if leader.mesh.tp.size > 1:
        broadcast_command(leader.mesh.tp, pickled((method, args, {})))
    return method(leader, *args)


def gather_weights(worker: Worker) -> None:
    # The ranks of a replica must capture their collectives together.
    if any(worker.mesh.tp.objects(worker.model.weight_sharding.gather())):
        worker.executor.forget_graphs()


@torch.no_grad()
def relay_weights(worker: Worker) -> None:
    """Broadcasts the trained weights, in buckets, to the ranks that only sample."""
    relay = worker.mesh.relay
    if not (relay.size > 1 or worker.mesh.fsdp):
        return
    bucket: list[Tensor] = []
    for weight in worker.trained_weights():
        for part in weight.view(-1).split(_BUCKET_FLOATS):
            if sum(map(len, bucket)) + len(part) > _BUCKET_FLOATS:
                _broadcast(bucket, relay)
                bucket = []
            bucket.append(part)
    _broadcast(bucket, relay)


def _broadcast(bucket: list[Tensor], relay: Group) -> None:
    if relay.size > 1:
        flat = torch.cat(bucket)
        with collective():
            dist.broadcast(flat, group=handle_of(relay), group_src=relay.size - 1)
        for part, received in zip(bucket, flat.split([*map(len, bucket)]), strict=True):
            part.copy_(received)
