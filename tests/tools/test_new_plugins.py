"""What `areno plugins new` writes, and examples/plugin, install and pass their own tests."""

import compileall
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from areno_tools.scaffold.command import PLUGIN_KINDS
from helpers.commands import areno, succeeds


def run(*arguments, **options):
    result = subprocess.run(
        [sys.executable, "-m", *arguments], capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_each_kind_of_plugin_installs_and_passes_its_own_tests(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # With tests/ on the path, its folder `algos` would count as a package that has that name.
    monkeypatch.setattr(sys, "path", [path for path in sys.path if Path(path) != root / "tests"])
    for kind in PLUGIN_KINDS:
        # Names that `transformers` and our own entry points have too.
        name = {"model": "olmo2", "algorithm": "algos"}.get(kind, f"my-{kind}")
        succeeds(f"plugins new {name} --kind {kind}")
    folders = [*tmp_path.iterdir(), shutil.copytree(root / "examples/plugin", tmp_path / "example")]
    run("ruff", "check", "--isolated", "--line-length", "100", "--select", "E,F,W", *folders)
    offline = "--no-index", "--no-deps", "--no-build-isolation"
    run("pip", "install", *offline, "--target", "site", *folders)
    there = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    listed = run("areno", "plugins", **there)
    assert "FAILED" not in listed and "tool parsers: my_tool_parser" in listed
    assert "21 passed" in run("pytest", *(folder / "tests" for folder in folders), **there)
    shown = "import sys; from areno.cli.train import run; print('torch' in sys.modules, run.params)"
    flags = subprocess.check_output([sys.executable, "-c", shown], text=True, **there)
    assert flags.startswith("False") and "keep_best" in flags and "baseline" in flags


@pytest.mark.parametrize("kind", PLUGIN_KINDS)
def test_a_new_plugin_is_valid_python_with_an_entry_point(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    succeeds(f"plugins new my-idea --kind {kind}")
    project = tomllib.loads(Path("my-idea/pyproject.toml").read_text())["project"]
    (package,) = project["entry-points"]["areno"].values()
    assert Path("my-idea/src", package, "__init__.py").is_file()
    assert compileall.compile_dir("my-idea", quiet=1)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("My.Idea", "lower-case"),
        ("json", "taken"),
        ("class", "taken"),
        ("grpo", "taken"),
        ("pyyaml", "taken"),
        ("areno-2x", "lower-case"),
        ("mine", "exists"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_written(tmp_path, monkeypatch, name, words):
    monkeypatch.chdir(tmp_path)
    Path("mine").mkdir()
    assert words in areno(f"plugins new {name} --kind loss").output
    assert [path.name for path in tmp_path.rglob("*")] == ["mine"]
