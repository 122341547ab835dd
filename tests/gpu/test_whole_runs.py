"""whole_runs.py on a simulated device. `make gpu-check` gives that file to pytest itself."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(os.environ["TEST_DEVICE"] == "cuda", reason="there is a real one")
def test_on_a_simulated_device():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("whole_runs.py")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr
