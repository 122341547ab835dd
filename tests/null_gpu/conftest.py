"""The null GPU's fixtures. NULL_GPU_WORK names the folder for torch, the driver and the kernels."""

import os
import shutil
from functools import cache, partial
from pathlib import Path

import pytest

from helpers.commands import GROUP_REWARD
from null_gpu import build, hollow
from null_gpu.machine import Machine


@pytest.fixture(scope="session")
def work(root):
    folder = Path(os.environ.get("NULL_GPU_WORK") or root / "build/null-gpu").resolve()
    build.install_torch(folder / "site")
    build.build_driver(folder / "site", folder / "stub")
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return cache(lambda name: hollow.write(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def machine(work, root, tmp_path):
    """Makes a machine of a card. Its folder has the word problems' rows, and a reward for them."""
    for rows in (root / "examples/word_problems").glob("*.jsonl"):
        shutil.copy(rows, tmp_path)
    (tmp_path / "reward.py").write_text(GROUP_REWARD)
    yield partial(Machine, work, tmp_path)
    for tensors in tmp_path.rglob("*.safetensors"):  # gigabytes of zeros
        tensors.unlink()


@pytest.fixture(params=["H100", "T4"])
def gpu(request, machine):
    return machine(request.param)
