"""The source and the tests keep to the project's rules of structure."""

import ast
import re
from collections import Counter
from importlib.metadata import packages_distributions
from pathlib import Path
from pkgutil import resolve_name

import pytest

import areno
from areno import api, internal, plugin
from areno.plugins.registry import hints, installed


def test_core_stays_small(root):
    total = sum(path.read_text().count("\n") for path in (root / "areno-core/src").rglob("*.py"))
    assert 0 < total < 23_500, "Move what not every user needs to a plugin."


def test_no_folder_of_core_has_over_twenty_modules(root):
    files = (root / "areno-core/src").rglob("*.py")
    counts = Counter(path.parent.name for path in files if path.name != "__init__.py")
    assert counts["engine"] > 0
    assert {folder: count for folder, count in counts.items() if count > 20} == {}


@pytest.mark.parametrize("module", [areno, api, plugin, internal], ids=lambda each: each.__name__)
def test_every_name_that_a_stub_lists_loads(module):
    assert module.__all__
    for name in module.__all__:
        getattr(module, name)


def test_a_name_that_was_loaded_does_not_show_up_in_areno():
    assert plugin.Attention and api.TrainSequence
    assert not {"Attention", "TrainSequence"} & vars(areno).keys()
    with pytest.raises(AttributeError, match=r"'areno\.plugin' has no attribute 'Trainer'"):
        _ = plugin.Trainer


def test_cores_code_names_no_model_or_algorithm(root):
    names = [*installed().names("algorithms"), "qwen", "smollm", "llama(?!3|-factory|.cpp)"]
    assert hints()["default_algorithm"] in names
    pattern = re.compile(rf"\b({'|'.join(names)})\b", re.IGNORECASE)
    files = (root / "areno-core/src").rglob("*.py")
    verls_column = "reward_model.ground_truth"
    texts = {str(path): path.read_text().replace(verls_column, "") for path in files}
    assert [path for path, text in texts.items() if pattern.search(text)] == []


def imported_names(path):
    """Yields each part of each dotted name that the file imports, also inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in (getattr(node, "module", None) or "", *(each.name for each in node.names)):
                yield from name.split(".")


def test_nothing_imports_a_test_module(root):
    files = [
        path for name in ("tests", "benchmarks", "docs") for path in root.glob(f"{name}/**/*.py")
    ]
    tests = {"conftest", "whole_runs", *(path.stem for path in root.glob("tests/**/test_*.py"))}
    assert Path(__file__).stem in tests
    found = [(str(path), name) for path in files for name in imported_names(path) if name in tests]
    assert found == [], "Move what they share to tests/helpers, or to a conftest.py."


def test_every_name_that_a_script_takes_from_us_exists(root):
    """No test runs most of these scripts, so a name that moved would otherwise go unseen."""
    folders = ("benchmarks", "docs", "examples", "tests/scripts")
    names = set()
    for path in (path for folder in folders for path in root.glob(f"{folder}/*.py")):
        names |= {*re.findall(r'patch\("(areno[\w.]+)"', text := path.read_text())}
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and re.match("areno|helpers", node.module or ""):
                names |= {f"{node.module}.{each.name}" for each in node.names}
    assert {"areno.api.Trainer", "areno.ops.sample"} <= names
    for name in sorted(names):
        resolve_name(name)


def test_no_folder_of_tests_shadows_an_installed_package(root):
    """tests/ is on the path, so with an __init__.py, tests/kernels would hide `kernels`."""
    packages = [path.parent for path in root.glob("tests/**/__init__.py")]
    assert packages == [root / "tests/helpers"]
    assert "helpers" not in packages_distributions()
