"""Gloo never gives up a send that it had queued when the peer died. Rank 0 must still end.

Rank 0 may have to exit, so each group of workers runs in a process of its own.
"""

import subprocess
import sys
from queue import SimpleQueue
from textwrap import dedent

import pytest
import torch

from areno_distributed.heartbeat import HeartbeatMonitor, start_heartbeat
from helpers.marks import slow

PRELUDE = """
import os, signal, threading, time
import psutil, torch
from areno.api import ArenoConfig, ArenoError
from areno.distributed.launcher import run_worker_if_launched
from areno_distributed import worker_group
from areno_distributed.collectives import collective

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
worker_group._EXIT_DELAY_S = 1

def start(**layout):
    run_worker_if_launched()
    config = ArenoConfig(world_size=2, worker_timeout_s=4, **layout)
    workers = worker_group.DistributedWorkerGroup(config, lambda mesh: mesh)
    workers.on_all(lambda mesh: None)
    return workers

def own_rank(workers, rank):
    process = psutil.Process(workers._processes[rank].pid)
    assert process.ppid() == os.getpid()
    return process
"""

IN_A_SEND = """
    def send_much(mesh):
        tensor = torch.zeros(2**24)  # more than the sockets hold, so Gloo has to queue it
        with collective():
            if mesh.tp.rank:  # it asks for the tensor, and then says that it has asked
                receiving = torch.distributed.irecv(tensor, 0, mesh.tp.handle)
                torch.distributed.send(torch.zeros(1), 0, mesh.tp.handle)
                receiving.wait()
            else:
                torch.distributed.recv(torch.zeros(1), 1, mesh.tp.handle)
                rank_1 = psutil.Process(pid)
                rank_1.suspend()
                threading.Timer(0.5, rank_1.send_signal, [signal.{name}]).start()
                torch.distributed.send(tensor, 1, mesh.tp.handle)

    workers = start(tp_size=2)
    pid = own_rank(workers, 1).pid
    workers.on_all(send_much)
"""


TORCHRUN = (
    "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --no-python"
)


def run(program, launcher=()):
    command = [*launcher, sys.executable, "-c", PRELUDE + dedent(program)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("name", "words"), [("SIGKILL", "Rank 1 died"), slow("SIGSTOP", "Rank 1 has not answered")]
)
def test_a_rank_that_is_lost_in_the_middle_of_a_send_is_named(name, words):
    ended = run(IN_A_SEND.format(name=name))
    assert ended.returncode == 1 and f"Error: {words}" in ended.stderr


def test_rank_0_raises_and_lives_on_if_it_is_only_busy_when_a_rank_dies():
    ended = run("""
        def compute_for_long(mesh):
            signal.raise_signal(signal.SIGKILL) if mesh.tp.rank else time.sleep(3)

        workers = start(tp_size=2)
        try:
            workers.on_all(compute_for_long)
        except ArenoError as error:
            workers.close()
            print("Caught:", error)
    """)
    assert ended.returncode == 0 and "Caught: Rank 1 died" in ended.stdout


def test_a_rank_that_is_frozen_at_the_end_does_not_hold_up_closing():
    ended = run("""
        workers = start(tp_size=2)
        (frozen := own_rank(workers, 1)).suspend()
        workers.close()
        time.sleep(2)  # longer than the delay of an exit
        print("Rank 1 is running:", frozen.is_running())
    """)
    assert ended.returncode == 0 and "Rank 1 is running: False" in ended.stdout


def test_a_rank_that_has_been_dismissed_is_not_blamed_for_its_silence():
    store, losses = torch.distributed.HashStore(), SimpleQueue()
    start_heartbeat(store, 1, 60)()
    store.add("beats/1", 1)
    store.add("beats/2", 1)  # both are silent from here on, and rank 1 is looked at first
    monitor = HeartbeatMonitor(store, 3, 0.5, {}, losses.put)
    assert losses.get(timeout=60).startswith("Rank 2 has not answered")
    monitor.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [(), (sys.executable, *TORCHRUN.split())], ids=["self-started", "torchrun"]
)
def test_rank_0_says_why_if_it_fails_while_its_helper_is_stuck(launcher):
    program = """
        def never_returns(command):
            with collective():
                threading.Event().wait()

        workers = start(rollout_devices=1)
        workers._send_to_trainers = never_returns
        workers.on_all(lambda mesh: 1 / 0)
    """
    ended = run(program, launcher)
    assert ended.returncode == 1 and "Error: Rank 0 failed: ZeroDivisionError" in ended.stderr
