"""Every rank but 0 runs this loop: it takes a command, executes it, and returns the result.

Between commands, a replica's leader generates for the requests that rank 0 has sent it, and the
replica's other ranks run the passes that their leader sends.
"""

import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn, Protocol

import torch.distributed as dist

from areno.base.orphans import when_orphaned
from areno.distributed.group import CollectiveError
from areno.distributed.heartbeat import exit_with_error, start_heartbeat
from areno.distributed.launcher import WorkerDone, is_hosted, is_launched_worker
from areno.distributed.link import Link
from areno.distributed.mesh import COLLECTIVE_TIMEOUT, Mesh
from areno.distributed.rendezvous import (
    Channels,
    connect_to_store,
    join_process_groups,
    request_port,
)
from areno.distributed.rpc import broadcast_command, gather_results, result_or_error
from areno.hardware.device import Placement
from areno.plugins.registry import installed


class Generating(Protocol):
    """A leader's worker has one of these as its `replica`."""

    is_held: bool  # it must not generate until rank 0 next sends it a message

    @property
    def busy(self) -> bool: ...

    def receive(self, message: Any) -> None: ...

    def step(self) -> object | None:
        """Runs one pass, and returns any message for rank 0."""


def run_worker_if_launched() -> None:
    """Turns every rank but 0 into a worker under a launcher, where all run the same program."""
    if is_launched_worker():
        run_worker(int(os.environ["RANK"]), os.environ["MASTER_ADDR"], request_port(), None)


def run_worker(rank: int, host: str, port: int, parent: int | None) -> NoReturn:
    # A stop signal reaches every rank, but rank 0 needs the others alive to save a checkpoint.
    for name in () if is_hosted() else ("SIGINT", "SIGTERM", "SIGHUP"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    if parent is not None:
        when_orphaned(parent, lambda: exit_with_error(f"Rank 0 died, so rank {rank} stops."))
    store = connect_to_store(host, port)
    try:
        config, build, plugins = pickle.loads(store.get("plan"))
        installed().adopt(plugins)
        beats = connect_to_store(host, port)
        stop_heartbeat = start_heartbeat(beats, rank, config.worker_timeout_s)
        mesh, channels = join_process_groups(store, rank, config)
        _serve(build(mesh), mesh, channels, stop_heartbeat)
        if Placement.of(config.runtime).on_gpu and not is_hosted():
            dist.destroy_process_group()  # NCCL expects this of every rank
    except BaseException as error:
        if isinstance(error, CollectiveError):
            time.sleep(2 * config.worker_timeout_s)  # rank 0 may yet find the rank at fault
        store.set(f"errors/{rank}", traceback.format_exc())
        time.sleep(COLLECTIVE_TIMEOUT.total_seconds())  # heartbeats go on until rank 0 ends this
    if is_hosted():
        raise WorkerDone
    sys.stdout.flush()
    os._exit(0)


def _serve(worker: Any, mesh: Mesh, channels: Channels, before_leaving: Callable[[], None]) -> None:
    commands = next(group for group in channels.commands if group.size > 1)
    inbox: SimpleQueue[Any] = SimpleQueue()
    link = Link(channels.leaders, 0, inbox.put) if channels.leaders.size > 1 else None
    while True:
        if link:
            _lead(worker, link, inbox)
            broadcast_command(mesh.tp, None)
        elif commands is channels.commands[0]:  # this rank samples
            while call := broadcast_command(mesh.tp, None):
                result_or_error(partial(_execute, worker, call))  # its leader has the same error
        if not (command := broadcast_command(commands, None)):
            break
        gather_results(commands, result_or_error(partial(_execute, worker, command)))
    before_leaving()
    with suppress(CollectiveError):
        if link:
            link.hang_up()
            link.wait_until_closed()
        gather_results(commands, None)


def _lead(worker: Any, link: Link, inbox: SimpleQueue[Any]) -> None:
    """Generates until rank 0 says, with a message of None, that a command follows."""
    replica: Generating | None = worker.replica
    while True:
        while not (replica and replica.busy and inbox.empty()):
            if (message := inbox.get()) is None:
                if replica:  # the command may change the weights
                    replica.is_held = True
                return
            assert replica
            replica.receive(message)
        if report := replica.step():
            link.send(report)


def _execute(worker: object, command: bytes) -> object:
    method, arguments, options = pickle.loads(command)
    return method(worker, *arguments, **options)
