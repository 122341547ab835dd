"""Built wheels work in a new virtual environment. `make dist-check` tries slower installs."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

PROGRAM = """
import sys
from areno import Trainer
from areno.api import ArenoConfig, SamplingParams, TrainSequence

with Trainer(1, sys.argv[1], custom_config=ArenoConfig(optimizer={"lr": 1e-2})) as trainer:
    row = TrainSequence(tokens=trainer.rollout_batch(["hi"])[0].prompt_tokens + [4, 5, 6])
    for _ in range(30):
        trainer.train([row], lambda pack, logprobs: -logprobs.mean())
    params = SamplingParams(greedy=True, max_new_tokens=3)
    print(trainer.rollout_batch(["hi"], 1, params)[0].sequences[0].text)
"""
READ = "import sys; from areno.data.locate import open_rows; print(*open_rows(sys.argv[1]))"


def run(*command, **variables):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def build(root, name, folder, **variables):
    leftovers = shutil.ignore_patterns("*.so", "build", "*.egg-info")
    source = shutil.copytree(root / name, folder / name, ignore=leftovers)
    # The wheel is built from the sdist, so this checks both.
    result = run(sys.executable, "-m", "build", "--no-isolation", source, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return next((source / "dist").glob("*.whl"))


@pytest.fixture(scope="module")
def wheels(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    names = ("areno-core", "areno-models-qwen", "areno-models-common")
    return [build(root, name, folder) for name in names]


def new_venv(folder, wheels):
    """Third-party packages are linked from this environment; of AReno it has only `wheels`."""
    venv.create(folder)
    packages = next(folder.glob("lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "areno" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    result = run(folder / "bin/python", "-m", "pip", "install", "--no-index", *wheels)
    assert result.returncode == 0, result.stderr
    return folder / "bin"


def test_core_and_one_family_are_a_working_stack(wheels, tmp_path, ckpt, checkpoints):
    bin_dir = new_venv(tmp_path / "venv", wheels)
    result = run(bin_dir / "python", "-c", PROGRAM, ckpt)
    assert result.stdout == "bcd\n", result.stderr
    missing = run(bin_dir / "python", "-c", PROGRAM, checkpoints("llama"))
    assert "Install areno-models-llama" in missing.stderr
    assert "Install areno-algos" in run(bin_dir / "areno", "train").stderr
    assert "Install areno-tools" in run(bin_dir / "areno", "check").stderr
    two_ranks = PROGRAM.replace("Trainer(1,", "Trainer(2,")
    assert "Install areno-distributed" in run(bin_dir / "python", "-c", two_ranks, ckpt).stderr


def test_a_table_is_read_once_areno_data_is_installed(root, wheels, tmp_path):
    python = new_venv(tmp_path / "venv", wheels) / "python"
    (table := tmp_path / "rows.csv").write_text("prompt\nhi\n")
    assert "Install areno-data" in run(python, "-c", READ, table).stderr
    run(python, "-m", "pip", "install", "--no-index", build(root, "areno-data", tmp_path))
    result = run(python, "-c", READ, table)
    assert result.stdout == "{'prompt': 'hi'}\n", result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [{"ARENO_BUILD_EXT": "0"}, {"CC": "/no/compiler", "CXX": "/no/compiler"}],
    ids=["build turned off", "no compiler"],
)
def test_the_kernels_install_without_their_libraries_and_say_so(root, wheels, tmp_path, variables):
    kernels = build(root, "areno-kernels", tmp_path, **variables)
    with zipfile.ZipFile(kernels) as wheel:
        suffixes = {Path(name).suffix for name in wheel.namelist()}
    assert ".py" in suffixes and ".so" not in suffixes
    tools = build(root, "areno-tools", tmp_path)
    result = run(new_venv(tmp_path / "venv", [*wheels, kernels, tools]) / "areno", "check")
    assert result.returncode == 0
    assert "WARN  The C++ kernels were not built" in result.stdout
    assert "slower" in result.stdout and "attention" in result.stdout
