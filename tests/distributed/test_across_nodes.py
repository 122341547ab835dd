"""Runs under Ray, and across a link that fails, each in network namespaces of the test's own."""

import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from helpers.commands import lines, succeeds

pytestmark = pytest.mark.slow
RUN = "run recipe.toml --reward-in-process --fsdp --save-interval 2 --resume"
WEIGHTS = "final/model.safetensors"


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True)


@pytest.fixture
def nodes():
    """Gives a function that starts Python on node 0 or 1, and the names of their namespaces."""
    names, started = [f"areno-{uuid.uuid4().hex[:8]}" for _ in range(2)], []
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    ip(f"netns add {names[1]}")
    ip(f"-n {names[0]} link add link0 type veth peer name link0 netns {names[1]}")
    for number, name in enumerate(names):
        ip(f"-n {name} address add 10.77.0.{number + 1}/24 dev link0")
        ip(f"-n {name} link set link0 up")
        ip(f"-n {name} link set lo up")

    def start(number, line, **variables):
        variables = os.environ | {"GLOO_SOCKET_IFNAME": "link0", "OMP_NUM_THREADS": "1"} | variables
        command = ["ip", "netns", "exec", names[number], sys.executable, *line.split()]
        started.append(psutil.Popen(command, env=variables))
        return started[-1]

    yield start, names
    for process in (process for process in started if process.poll() is None):
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
    for name in names:
        ip(f"netns delete {name}")


def test_two_nodes_lose_their_link_and_finish_after_a_restart(project, nodes):
    start, names = nodes

    def launch():
        node = "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 10.77.0.1"
        run = f"-m areno {RUN} --max-steps 30 --worker-timeout-s 5"
        return [
            start(n, f"{node} --local-addr 10.77.0.{n + 1} --node-rank {n} {run}") for n in (0, 1)
        ]

    first, deadline = launch(), time.monotonic() + 180
    while not Path("out/step_000002").exists():
        assert time.monotonic() < deadline and all(node.poll() is None for node in first)
        time.sleep(0.02)
    ip(f"-n {names[1]} link set link0 down")
    assert all(node.wait(120) for node in first) and not Path("out/step_000030").exists()
    ip(f"-n {names[1]} link set link0 up")
    assert [node.wait(300) for node in launch()] == [0, 0]
    assert [line["step"] for line in lines("out/metrics.jsonl")] == [*range(1, 31)]
    succeeds(f"{RUN} --max-steps 30 --world-size 2 --save-path unbroken")
    assert Path("out", WEIGHTS).read_bytes() == Path("unbroken", WEIGHTS).read_bytes()


def test_the_ray_example_trains_as_our_own_ranks_do(project, nodes, root, tmp_path):
    with Path("recipe.toml").open("a") as recipe:
        recipe.write("max_steps = 3\n")
    start, names = nodes
    ip(f"-n {names[0]} route add default via 10.77.0.2")  # Ray finds its address by the route
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "HOME": str(tmp_path)}
    assert start(0, f"{root}/examples/ray_train.py recipe.toml out", **quiet).wait(300) == 0
    succeeds(f"{RUN} --world-size 2 --save-path own")
    assert Path("out", WEIGHTS).read_bytes() == Path("own", WEIGHTS).read_bytes()
