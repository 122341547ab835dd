"""Every rank but 0 runs this loop: it takes a command, executes it, and returns the result."""

import os
import pickle
import signal
import sys
import time
import traceback
from typing import NoReturn

import torch.distributed as dist

from areno.base.device import Placement
from areno.base.plugins.registry import installed
from areno.distributed.group import CollectiveError, Group
from areno.distributed.heartbeat import start_heartbeat
from areno.distributed.launcher import is_launched_worker
from areno.distributed.mesh import COLLECTIVE_TIMEOUT
from areno.distributed.rendezvous import connect_to_store, join_process_groups, request_port
from areno.distributed.rpc import broadcast_command, gather_results, result_or_error


def run_worker_if_launched() -> None:
    """Turns every rank but 0 into a worker under torchrun, where all run the same program."""
    if is_launched_worker():
        run_worker(int(os.environ["RANK"]), os.environ["MASTER_ADDR"], request_port(), None)


def run_worker(rank: int, host: str, port: int, parent: int | None) -> NoReturn:
    # A stop signal reaches every rank, but rank 0 needs the others alive to save a checkpoint.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    store = connect_to_store(host, port)
    try:
        config, build, plugins = pickle.loads(store.get("plan"))
        start_heartbeat(connect_to_store(host, port), rank, config.worker_timeout_s, parent)
        installed().adopt(plugins)
        mesh, command_groups = join_process_groups(store, rank, config)
        _serve_commands(build(mesh), next(group for group in command_groups if group.size > 1))
        if Placement.of(config.runtime).on_gpu:
            dist.destroy_process_group()  # NCCL expects this of every rank
    except BaseException as error:
        if isinstance(error, CollectiveError):
            time.sleep(2 * config.worker_timeout_s)  # rank 0 may yet find the rank at fault
        store.set(f"errors/{rank}", traceback.format_exc())
        time.sleep(COLLECTIVE_TIMEOUT.total_seconds())  # heartbeats go on until rank 0 ends this
    sys.stdout.flush()
    os._exit(0)


def _serve_commands(worker: object, group: Group) -> None:
    def execute(command: bytes) -> object:
        method, arguments, options = pickle.loads(command)
        return method(worker, *arguments, **options)

    while command := broadcast_command(group, None):
        gather_results(group, result_or_error(lambda: execute(command)))
    gather_results(group, None)
