"""The ranks rendezvous at rank 0's store, which also holds their heartbeats."""

import os
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

from areno.internal import ArenoConfig, Launcher, Mesh, Placement
from areno.plugin import Group
from areno_distributed.collectives import collective
from areno_distributed.mesh import BACKENDS, COLLECTIVE_TIMEOUT, join_mesh, own_group

_RENDEZVOUS_TIMEOUT = timedelta(hours=1)  # rank 0 may first have a dataset and a model to fetch


def host_store(everywhere: bool) -> tuple[Any, int]:
    """Starts the store and returns it with its port. It is on loopback unless `everywhere`."""
    if everywhere:
        store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        return store, store.port
    listening = socket.create_server(("127.0.0.1", 0))
    port = listening.getsockname()[1]
    options: dict[str, Any] = {"master_listen_fd": listening.detach(), "wait_for_workers": False}
    return dist.TCPStore("127.0.0.1", port, is_master=True, **options), port


def connect_to_store(host: str, port: int) -> Any:
    return dist.TCPStore(host, port, timeout=_RENDEZVOUS_TIMEOUT)


# torchrun's store outlives a restart, with the last attempt's keys in it. So it is used only to
# request a new store's port, under a nonce that no earlier attempt has used.


def _launchers_store() -> Any:
    if Launcher.is_host():
        return _get_default_store()
    store, _, _ = next(dist.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
    return store


def request_port() -> int:
    store, nonce = _launchers_store(), uuid.uuid4().hex
    store.set(f"areno/asks/{os.environ['RANK']}", nonce)
    return int(store.get(f"areno/port/{nonce}"))


def announce_port(port: int, world_size: int, have_all_joined: Callable[[], bool]) -> None:
    store = _launchers_store()
    while not have_all_joined():
        for key in (f"areno/asks/{rank}" for rank in range(1, world_size)):
            if store.check([key]):
                store.set(f"areno/port/{store.get(key).decode()}", str(port))
        time.sleep(0.05)


@dataclass(frozen=True)
class Channels:
    commands: list[Group]  # for rank 0's commands to each process group
    leaders: Group  # the first rank of each replica that samples


def join_process_groups(store: Any, rank: int, parallel: ArenoConfig) -> tuple[Mesh, Channels]:
    if "OMP_NUM_THREADS" not in os.environ:
        local_ranks = Launcher.local_ranks(parallel.world_size)
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    if on_gpu := Placement.of(parallel.runtime).on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) if Launcher.world_size() else rank)
        # NCCL would register a CUDA graph's buffers, which can hang over expandable segments
        # (pytorch#158029).
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        if not Launcher.world_size():  # read when a group is first used, so it has to stay set
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    device_type = "cuda" if on_gpu else "cpu"
    with _new_threads_never_preempt(), collective():
        if not Launcher.is_host():
            Launcher.has_own_group = True
            dist.init_process_group(
                BACKENDS[device_type],
                store=dist.PrefixStore("torch", store),
                rank=rank,
                world_size=parallel.world_size,
                timeout=COLLECTIVE_TIMEOUT,
            )
        mesh = join_mesh(parallel, device_type)
        commands = [own_group([sorted({0, *ranks})]) for ranks in parallel.process_groups]
        return mesh, Channels(commands, own_group([parallel.samplers[:: parallel.tp_size]]))


@contextmanager
def _new_threads_never_preempt() -> Iterator[None]:
    """Gives new threads, which inherit it, the batch scheduling policy. When ranks fill every core,
    Gloo's small collectives are over twice as slow if its waking threads preempt one another."""
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    _schedule(os.SCHED_BATCH)
    try:
        yield
    finally:
        _schedule(os.SCHED_OTHER)


def _schedule(policy: int) -> None:
    with suppress(OSError):  # some sandboxes refuse it
        os.sched_setscheduler(0, policy, os.sched_param(0))
