"""The life of every rank but 0: take an order, carry it out, and report."""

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
from areno.distributed.heartbeat import beat, is_from_a_peer
from areno.distributed.launcher import is_launched_worker
from areno.distributed.mesh import PATIENCE
from areno.distributed.rendezvous import ask_for_port, assemble, reach_store
from areno.distributed.rpc import attempt, carry_out, hear, tell


def run_worker_if_launched() -> None:
    """Under torchrun every rank runs the same command. All but rank 0 stay in here."""
    if is_launched_worker():
        run_worker(int(os.environ["RANK"]), os.environ["MASTER_ADDR"], ask_for_port(), None)


def run_worker(rank: int, host: str, port: int, parent: int | None) -> NoReturn:
    # A stop is sent to every rank, and rank 0 needs the others to save.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    store = reach_store(host, port)
    try:
        parallel, build, plugins = pickle.loads(store.get("plan"))
        beat(reach_store(host, port), rank, parallel.worker_timeout_s, parent)
        installed().adopt(plugins)
        mesh, lines = assemble(store, rank, parallel)
        line, member = next(line for line in lines if line.size > 1), build(mesh)
        while order := hear(line, None):
            tell(line, attempt(lambda: carry_out(member, *pickle.loads(order))))
        tell(line, None)
        if Placement.of(parallel.runtime).on_gpu:
            dist.destroy_process_group()  # NCCL expects every rank to
    except BaseException as error:
        if not is_from_a_peer(error):
            store.set(f"errors/{rank}", traceback.format_exc())
        time.sleep(PATIENCE.total_seconds())  # still beating, until rank 0 has found the cause
    sys.stdout.flush()
    os._exit(0)
