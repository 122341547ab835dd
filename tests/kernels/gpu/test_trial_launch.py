"""`areno check` launches a kernel on a GPU, and says what Triton lacks if it cannot."""

import shutil
import sysconfig

import pytest
import torch

from helpers.commands import areno

pytest.importorskip("triton")


@pytest.fixture
def check(monkeypatch):
    """Runs the command as if there were a GPU, whose launches raise `error`."""
    from areno_kernels.gpu import launch

    def check(error=None):
        launched, ones = [], torch.ones

        def start(kernel, *_):
            launched.append(kernel)
            if error:
                raise error

        monkeypatch.setattr(launch, "start", start)
        monkeypatch.setattr(torch, "ones", lambda *a, **k: ones(*a, **k | {"device": "cpu"}))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "H100")
        result = areno("check")
        assert len(launched) == 1 and result.exit_code == bool(error), result.output
        return result.output.splitlines()[-1]

    monkeypatch.delenv("CC", raising=False)
    return check


def test_a_launch_that_works_passes(check):
    assert check().startswith("OK    Triton kernels")


def test_a_missing_compiler_is_named(check, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert "needs a C compiler. Install gcc" in check(RuntimeError())
    monkeypatch.setenv("CC", "my-cc")
    assert "CC names my-cc" in check(FileNotFoundError())


def test_missing_headers_are_named_and_any_other_error_is_shown(check, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    assert f"needs {tmp_path}/Python.h" in check(RuntimeError())
    (tmp_path / "Python.h").touch()
    assert check(OSError("no libcuda")).endswith("a kernel. OSError: no libcuda")
