"""The life of every rank but 0: take an order, carry it out, and report."""

import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from areno.base.config import ArenoConfig
from areno.base.device import Placement
from areno.base.errors import ArenoError
from areno.base.plugins.registry import installed
from areno.distributed.group import Group
from areno.distributed.heartbeat import beat, is_from_a_peer
from areno.distributed.launcher import is_follower, launched_size, ranks_on_this_machine
from areno.distributed.mesh import PATIENCE, Mesh, own_group
from areno.distributed.rendezvous import ask_for_port, reach_store


def follow_if_launched() -> None:
    """Under torchrun every rank runs the same command. All but rank 0 stay in here."""
    if is_follower():
        follow(int(os.environ["RANK"]), os.environ["MASTER_ADDR"], ask_for_port(), None)


def follow(rank: int, host: str, port: int, parent: int | None) -> NoReturn:
    # A stop is sent to every rank, and rank 0 needs the others to save.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    store = reach_store(host, port)
    try:
        layout, build, plugins = pickle.loads(store.get("plan"))
        beat(reach_store(host, port), rank, layout.worker_timeout_s, parent)
        installed().adopt(plugins)
        mesh, lines = assemble(store, rank, layout)
        line, member = next(line for line in lines if line.size > 1), build(mesh)
        while order := hear(line, None):
            tell(line, attempt(lambda: carry_out(member, *pickle.loads(order))))
        tell(line, None)
        if Placement.of(layout.runtime).on_gpu:
            dist.destroy_process_group()  # NCCL expects every rank to
    except BaseException as error:
        if not is_from_a_peer(error):
            store.set(f"errors/{rank}", traceback.format_exc())
        time.sleep(PATIENCE.total_seconds())  # still beating, until rank 0 has found the cause
    sys.stdout.flush()
    os._exit(0)


def assemble(store: Any, rank: int, layout: ArenoConfig) -> tuple[Mesh, list[Group]]:
    """The rank's mesh, and for each crew, the group in which rank 0 gives it orders."""
    if "OMP_NUM_THREADS" not in os.environ:
        sharers = ranks_on_this_machine(layout.world_size)
        torch.set_num_threads(max(1, torch.get_num_threads() // sharers))
    if on_gpu := Placement.of(layout.runtime).on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) if launched_size() else rank)
        if not launched_size():  # read when a group is first used, so it has to stay set
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with _new_threads_never_preempt():
        dist.init_process_group(
            # Orders and other objects stay on Gloo, where waiting for them keeps no GPU busy.
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
            store=dist.PrefixStore("torch", store),
            rank=rank,
            world_size=layout.world_size,
            timeout=PATIENCE,
        )
        return Mesh.join(layout), [own_group([sorted({0, *crew})]) for crew in layout.crews]


@contextmanager
def _new_threads_never_preempt() -> Iterator[None]:
    """Where ranks take every core, Gloo's small collectives are over twice as slow if its threads
    may push one another off a core as they wake. A thread inherits its maker's policy."""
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


def carry_out(member: Any, method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(member, method)(*arguments)


def attempt(work: Callable[[], Any]) -> Any:
    """These errors come to all ranks alike, or after their last collective: the team goes on."""
    try:
        return work()
    except (ArenoError, OSError) as error:
        return error


def hear(line: Group, order: bytes | None) -> bytes | None:
    box = [order]
    if line.size > 1:
        dist.broadcast_object_list(box, 0, line.handle)
    return box[0]


def tell(line: Group, result: Any) -> list[Any]:
    results = [result] * line.size
    if line.size > 1:
        dist.gather_object(result, None if line.rank else results, 0, line.handle)
    return results
