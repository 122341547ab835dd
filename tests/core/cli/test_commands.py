"""The commands start quickly, describe the install, and correct usual slips."""

import json
import subprocess
import sys

import pytest

from helpers.commands import areno


def test_check_and_env_describe_a_full_install():
    result = areno("check")
    assert result.exit_code == 0 and "OK    C++ kernels" in result.output
    assert json.loads(areno("env --json").output)["packages"]["areno-kernels"]
    assert "torch: " in areno("env").output


@pytest.mark.parametrize(
    ("command", "heavy", "shown"),
    [("--help", "pydantic", "plugins"), ("train --help", "torch", "--gspo-clip-eps")],
)
def test_help_imports_nothing_heavy(command, heavy, shown):
    line = [sys.executable, "-X", "importtime", "-m", "areno", *command.split()]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.split("|")[-1].strip() for row in result.stderr.splitlines()}
    assert shown in result.stdout and "click" in imported and heavy not in imported


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--learning_rate 1", "'--lr'"),
        ("recipe.toml", "areno run recipe.toml"),
        ("--loss-params cap=3", "cap=3 is not JSON"),
    ],
)
def test_a_usual_slip_is_pointed_to_its_remedy(flags, words):
    assert words in areno(f"train {flags}").output
