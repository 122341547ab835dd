"""Each test here runs on every build of the kernels that this CPU can run.

The slow suite adds builds by clang, and builds for Arm under an emulator.
"""

from contextlib import closing

import pytest
import torch

from areno_kernels.cpu import native
from helpers import toolchains
from helpers.marks import slow


@pytest.fixture(scope="session", params=[*native.built_targets(), *map(slow, toolchains.COMPILERS)])
def library(request, tmp_path_factory):
    installed = native.built_targets()
    if request.param in installed:
        yield native.Library(installed[request.param])
        return
    built = toolchains.build(request.param, tmp_path_factory.mktemp("build"))
    if "neon" in built:
        uses_openmp = b"libgomp" in (content := built["neon"].read_bytes()) or b"libomp" in content
        assert uses_openmp == (request.param == "arm with gcc")
        with closing(toolchains.EmulatedLibrary(built["neon"])) as emulated:
            yield emulated
    else:
        yield native.Library(built[next(iter(installed))])


@pytest.fixture(autouse=True)
def target(library, monkeypatch):
    monkeypatch.setattr(native, "library", library)
    torch.manual_seed(0)
