"""Launches one small kernel, to show that Triton works on this machine."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

from areno.plugin import ArenoError
from areno_kernels.gpu.norm import rms_norm

_SIZE = 128


def try_launch(device: torch.device) -> None:
    """Raises `ArenoError`, with the likely cause, unless a kernel can be compiled and run."""
    try:
        x = torch.ones(1, _SIZE, device=device)
        rms_norm(x, x[0], 1e-6).cpu()  # a kernel's fault shows only when the host waits
    except Exception as error:  # Triton passes on the errors of compilers and the driver
        cause = _missing_tool() or f"{type(error).__name__}: {error}"
        raise ArenoError(f"Triton cannot launch a kernel. {cause}") from error


def _missing_tool() -> str | None:
    """Triton builds its launcher from C source, as a Python extension."""
    if named := os.environ.get("CC"):
        if not shutil.which(named):
            return f"It needs a C compiler, and CC names {named}, which is not a program."
    elif not (shutil.which("gcc") or shutil.which("clang")):
        return "It needs a C compiler. Install gcc or clang, or set CC."
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"It needs {header}. Install Python's headers ({package} on Debian and Ubuntu)."
    return None
