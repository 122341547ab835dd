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
from typing import Any

import torch.distributed as dist

from areno.internal import Launcher, Mesh, Placement, installed, when_orphaned
from areno_distributed.collectives import CollectiveError
from areno_distributed.heartbeat import exit_with_error, start_heartbeat
from areno_distributed.link import Link
from areno_distributed.mesh import COLLECTIVE_TIMEOUT
from areno_distributed.rendezvous import (
    Channels,
    connect_to_store,
    join_process_groups,
    request_port,
)
from areno_distributed.replica import Replica
from areno_distributed.rpc import broadcast_command, gather_results, result_or_error


def run_launched_worker() -> None:
    run_worker(int(os.environ["RANK"]), os.environ["MASTER_ADDR"], request_port(), None)


def run_worker(rank: int, host: str, port: int, parent: int | None) -> None:
    """Serves rank 0, and then ends the process unless that belongs to a host."""
    # A stop signal reaches every rank, but rank 0 needs the others alive to save a checkpoint.
    for name in () if Launcher.is_host() else ("SIGINT", "SIGTERM", "SIGHUP"):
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
        if Placement.of(config.runtime).on_gpu and not Launcher.is_host():
            dist.destroy_process_group()  # NCCL expects this of every rank
    except BaseException as error:
        if isinstance(error, CollectiveError):
            time.sleep(2 * config.worker_timeout_s)  # rank 0 may yet find the rank at fault
        store.set(f"errors/{rank}", traceback.format_exc())
        time.sleep(COLLECTIVE_TIMEOUT.total_seconds())  # heartbeats go on until rank 0 ends this
    if not Launcher.is_host():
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
    replica: Replica | None = worker.replica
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
