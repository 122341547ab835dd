"""P21: ranks that die or freeze, started by a run itself or by torchrun."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from areno.parallel.team import Team
from commands import areno, lines, succeeds

RUN = "run recipe.toml --reward-in-process --save-interval 2 --resume"


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("layout", "order", "blow", "words"),
    [
        ("2 --tp-size 2", "generate", signal.SIGKILL, "Rank 1 died, with status -9"),
        ("3", "train", signal.SIGKILL, "Rank 2 died"),
        ("2", "train", signal.SIGSTOP, "Rank 1 has not answered"),
        ("2 --rollout-devices 1", "relay_weights", signal.SIGKILL, "Rank 1 died"),
        (
            "2 --rollout-devices 1 --max-staleness 1",
            "relay_weights",
            signal.SIGSTOP,
            "Rank 1 has not answered",
        ),
    ],
)
def test_a_lost_rank_is_named_soon_and_the_run_resumes(
    project, monkeypatch, layout, order, blow, words
):
    ranks, struck, samplers = [], [], Team.samplers

    def striking(team, method, *arguments):
        if method == order and Path("out/step_000002").exists() and not struck:
            ranks.extend(psutil.Process(process.pid) for process in team._processes.values())
            ranks[-1].send_signal(blow)
            struck.append(time.monotonic())
        return samplers(team, method, *arguments)

    monkeypatch.setattr(Team, "samplers", striking)
    result = areno(f"{RUN} --max-steps 4 --worker-timeout-s 3 --world-size {layout}")
    assert result.exit_code == 1 and f"Error: {words}" in result.output
    assert "go on from step 2" in result.output
    assert time.monotonic() - struck[0] < 20 and all(map(is_gone, ranks))
    succeeds(f"{RUN} --max-steps 4")
    assert [line["step"] for line in lines("out/metrics.jsonl")] == [1, 2, 3, 4]
    assert len(lines("out/samples.jsonl")) == 8 * (10 + 4)


@pytest.mark.parametrize("blow", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_all_saves_and_no_rank_outlives_rank_0(project, blow):
    command = [sys.executable, "-m", "areno", *f"{RUN} --max-steps 9999 --world-size 2".split()]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        wait_for(Path("out/step_000002").exists)
        others = psutil.Process(process.pid).children(recursive=True)
        for each in [process, *(others if blow == signal.SIGTERM else ())]:
            each.send_signal(blow)
        output = process.communicate(timeout=60)[0]
    finally:
        process.kill()
    wait_for(lambda: all(map(is_gone, others)), 20)
    assert ("Saved step" in output) == (blow == signal.SIGTERM)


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
