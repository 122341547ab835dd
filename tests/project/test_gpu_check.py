"""The GPU check notices a wrong result in 16 bits, and goes on after a stage has failed."""

import json
import subprocess
import sys
from importlib import import_module

import pytest
import torch

from areno.ops.dispatch import kernels_for

pytestmark = pytest.mark.slow


def with_a_wrong_scale(attention):
    return lambda q, k, v, seen, scale, *others: attention(q, k, v, seen, 1.2 * scale, *others)


def with_a_wrong_gradient(attention):
    return lambda q, k, *others: attention(q, k + 0.1 * (k - k.detach()), *others)


@pytest.mark.parametrize(
    ("op", "fault", "named"),
    [
        ("attention", lambda right: right, None),
        ("paged_attention", with_a_wrong_scale, "fp32: sampled_logprobs"),
        ("attention", with_a_wrong_gradient, "fp32: gradients"),
    ],
)
def test_a_wrong_kernel_fails_the_comparison(root, tmp_path, monkeypatch, op, fault, named):
    monkeypatch.syspath_prepend(root / "benchmarks")
    stages, kernels = import_module("gpu_stages"), kernels_for("cpu").ops
    monkeypatch.setitem(kernels, op, fault(kernels[op]))
    torch.manual_seed(0)
    figures = stages.exactness(stages.Bench("cpu", tmp_path))
    assert figures["failure"].endswith(named) if named else "failure" not in figures


def test_every_stage_runs_and_is_summed_up_although_each_fails(root, tmp_path):
    output = tmp_path / "found.json"
    command = [sys.executable, root / "benchmarks/gpu_check.py", "--output", output]
    ended = subprocess.run([*command, "--only", "machine", "learning"], capture_output=True)
    assert ended.returncode == 1
    *_, first, second = ended.stdout.decode().splitlines()
    assert first.startswith("FAIL  machine") and second.startswith("FAIL  learning")
    assert all("cannot work" in each["failure"] for each in json.loads(output.read_text()).values())
