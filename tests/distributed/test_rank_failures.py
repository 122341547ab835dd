"""A run survives ranks that die or freeze, whether it or torchrun started them."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy
import psutil
import pytest
import torch

from areno import Trainer
from areno.api import ArenoConfig, ArenoError, TrainSequence
from areno.plugin import loss
from areno.plugins.registry import installed
from areno.rollout.source import SampleSource
from areno_distributed import heartbeat
from areno_distributed.worker_group import DistributedWorkerGroup
from helpers.commands import areno, lines, succeeds
from helpers.marks import also_spawned, slow, spawned

RUN = "run recipe.toml --reward-in-process --save-interval 2 --resume"


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def own_process(pid):
    """Returns the process, once it is sure that this test started it and so may signal it."""
    process = psutil.Process(pid)
    assert psutil.Process() in process.parents()
    return process


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def strike(process, signal_number):
    """Freezes the process now, and signals it once rank 0 is waiting for it. A death in the very
    instant of a send could leave rank 0 stuck, and its exit would end this process too."""
    process.suspend()
    if signal_number != signal.SIGSTOP:
        threading.Timer(0.5, process.send_signal, [signal_number]).start()


@pytest.mark.parametrize(
    ("layout", "method_name", "signal_number", "words"),
    [
        ("2 --tp-size 2", "generate", signal.SIGKILL, "Rank 1 died, with status -9"),
        spawned("3", "train", signal.SIGKILL, "Rank 2 died"),
        ("2 --fsdp", "gather_weights", signal.SIGKILL, "Rank 1 died"),
        ("2", "post", signal.SIGKILL, "Rank 1 died"),
        ("2", "train", signal.SIGSTOP, "Rank 1 has not answered"),
        ("2 --rollout-devices 1", "relay_weights", signal.SIGKILL, "Rank 1 died"),
        slow(
            "2 --rollout-devices 1 --max-staleness 1",
            "relay_weights",
            signal.SIGSTOP,
            "Rank 1 has not answered",
        ),
    ],
)
def test_a_lost_rank_is_named_soon_and_the_run_resumes(
    project, monkeypatch, layout, method_name, signal_number, words
):
    route = {"generate": "on_own_replica", "post": "post"}.get(method_name, "on_samplers")
    ranks, struck, samplers = [], [], getattr(DistributedWorkerGroup, route)

    def striking(workers, method, *arguments):
        is_it = route == "post" or method.__name__ == method_name
        if is_it and Path("out/step_000002").exists() and not struck:
            ranks.extend(own_process(process.pid) for process in workers._processes.values())
            strike(ranks[-1], signal_number)
            struck.append(time.monotonic())
        return samplers(workers, method, *arguments)

    monkeypatch.setattr(DistributedWorkerGroup, route, striking)
    result = areno(f"{RUN} --max-steps 4 --batch-size 4 --worker-timeout-s 3 --world-size {layout}")
    assert result.exit_code == 1 and f"Error: {words}" in result.output
    assert "go on from step 2" in result.output
    assert time.monotonic() - struck[0] < 20 and all(map(is_gone, ranks))
    succeeds(f"{RUN} --max-steps 4")
    assert [line["step"] for line in lines("out/metrics.jsonl")] == [1, 2, 3, 4]
    assert len(lines("out/samples.jsonl")) == 8 * (10 + 4)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, slow(signal.SIGKILL)])
def test_a_signal_to_all_saves_and_no_rank_outlives_rank_0(project, signal_number):
    command = [sys.executable, "-m", "areno", *f"{RUN} --max-steps 9999 --world-size 2".split()]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        wait_for(Path("out/step_000002").exists)
        others = psutil.Process(process.pid).children(recursive=True)
        for each in [process, *(others if signal_number == signal.SIGTERM else ())]:
            each.send_signal(signal_number)
        output = process.communicate(timeout=60)[0]
    finally:
        process.kill()
    wait_for(lambda: all(map(is_gone, others)), 20)
    assert ("Saved step" in output) == (signal_number == signal.SIGTERM)


def test_torchrun_starts_the_ranks_of_a_run(project):
    launch = f"--standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m areno {RUN} --max-steps 2"
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=environment, check=True, timeout=300)
    succeeds(f"{RUN} --max-steps 2 --world-size 2 --save-path self_started")
    name = "final/model.safetensors"
    assert Path("out", name).read_bytes() == Path("self_started", name).read_bytes()


@pytest.mark.slow
def test_two_torchrun_nodes_lose_a_worker_restart_and_finish(project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts 3 "
        "--rdzv-backend c10d "
        f"--rdzv-endpoint 127.0.0.1:{port} --local-addr 127.0.0.1 --rdzv-conf last_call_timeout=1 "
        f"-m areno {RUN} --max-steps 30"
    )
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    nodes = [subprocess.Popen([sys.executable, *launch.split()], env=environment) for _ in range(2)]
    family = []
    try:
        wait_for(Path("out/step_000002").exists)
        workers = [child for node in nodes for child in psutil.Process(node.pid).children()]
        (victim,) = (worker for worker in workers if worker.environ()["RANK"] == "1")
        victim.kill()
        assert not Path("out/step_000030").exists()
        assert [node.wait(180) for node in nodes] == [0, 0]
    finally:
        for node in (node for node in nodes if node.poll() is None):
            family += [*psutil.Process(node.pid).children(recursive=True), node]
        for process in family:
            process.kill()
    assert [line["step"] for line in lines("out/metrics.jsonl")] == list(range(1, 31))
    succeeds(f"{RUN} --max-steps 30 --world-size 2 --save-path unbroken")
    name = "final/model.safetensors"
    assert Path("out", name).read_bytes() == Path("unbroken", name).read_bytes()


def test_a_rollout_error_during_an_update_still_saves_a_whole_checkpoint(project, monkeypatch):
    commands, trainers, collect = [], DistributedWorkerGroup.on_trainers, SampleSource.poll

    def counting(workers, while_waiting, method, *arguments):
        commands.append(method.__name__)
        return trainers(workers, while_waiting, method, *arguments)

    def failing(sampler):
        if commands.count("train") == 3:
            raise ArenoError("the rollout broke")
        collect(sampler)

    monkeypatch.setattr(DistributedWorkerGroup, "on_trainers", counting)
    monkeypatch.setattr(SampleSource, "poll", failing)
    layout = "--world-size 2 --rollout-devices 1 --max-staleness 1"
    assert "the rollout broke" in areno(f"{RUN} --max-steps 5 --save-interval 9 {layout}").output
    assert (
        json.loads(Path("out/step_000003/resume/roles.json").read_text())["actor"]["updates"] == 3
    )


def test_a_rank_that_freezes_as_it_starts_is_named(project, monkeypatch):
    class Plugins:  # each rank but 0 reads these, before its first heartbeat
        def __iter__(self):
            signal.raise_signal(signal.SIGSTOP)

    monkeypatch.setattr(type(installed()), "registered_by_hand", lambda _: Plugins())
    monkeypatch.setattr(heartbeat, "_BEATS_TO_START", 2)
    assert "Rank 1 has not answered" in areno(f"{RUN} --world-size 2 --worker-timeout-s 1").output


LOSES_A_RANK_WHILE_CONNECTING = """
import signal, sys, time
import areno, areno.api
from areno.plugins.registry import installed
from areno_distributed import worker_group

class Plugins:
    def __iter__(self):
        from areno_distributed import worker_loop

        worker_loop.join_process_groups = self.fail
        return iter(())

    def fail(self, *_, name=sys.argv[2]):
        time.sleep(1)  # rank 0 has heard its heartbeat by then, and waits for its address
        signal.raise_signal(getattr(signal, name))

installed().registered_by_hand = Plugins
worker_group._EXIT_DELAY_S = 1
areno.Trainer(2, sys.argv[1], custom_config=areno.api.ArenoConfig(worker_timeout_s=5)).init()
"""


@pytest.mark.parametrize(
    ("name", "words"), [("SIGKILL", "Rank 1 died"), slow("SIGSTOP", "Rank 1 has not answered")]
)
def test_a_rank_that_is_lost_while_the_ranks_connect_is_named(ckpt, name, words):
    command = [sys.executable, "-c", LOSES_A_RANK_WHILE_CONNECTING, ckpt, name]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert ended.returncode == 1 and f"Error: {words}" in ended.stderr


def test_a_closed_monitor_has_finished_with_a_loss():
    """Otherwise it could still be killing ranks while the group closes."""
    handled = []

    def on_loss(failure):
        time.sleep(0.3)
        handled.append(failure)

    store = torch.distributed.HashStore()
    store.set("errors/1", "no memory")
    monitor = heartbeat.HeartbeatMonitor(store, 2, 60, {}, on_loss)
    wait_for(lambda: monitor.failure)
    monitor.close()
    assert handled == ["Rank 1 failed:\nno memory"]


def test_a_rank_stops_if_rank_0_died_before_it_connected():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        port, not_its_parent = unanswered.getsockname()[1], os.getppid()
        program = (
            "from areno_distributed.worker_loop import run_worker\n"
            f"run_worker(1, '127.0.0.1', {port}, {not_its_parent})"
        )
        command = [sys.executable, "-c", program]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1 and "Rank 0 died, so rank 1 stops." in ended.stderr


@also_spawned
def test_ranks_draw_alike_in_a_loss_and_an_idle_engine_notices_a_death(ckpt):
    def drawing(batch):
        draws = torch.tensor([random.random(), numpy.random.rand(), float(torch.rand(()))])
        torch.distributed.all_gather(both := [draws.clone(), draws.clone()], draws)
        return -batch.logprobs, {"apart": (both[0] - both[1]).abs().max().item()}

    with Trainer(2, ckpt, custom_config=ArenoConfig(tp_size=2)) as trainer:
        assert trainer.train([TrainSequence(tokens=[3, 4, 5])], loss()(drawing))["apart"] == 0
        own_process(trainer._driver.workers._processes[1].pid).kill()
        deadline = time.monotonic() + 20
        with pytest.raises(ArenoError, match="Rank 1 died"):
            trainer._driver.service.run(lambda: time.monotonic() > deadline, survive_errors=True)
