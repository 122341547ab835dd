import os
import shutil
from functools import cache
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import pytest
from hypothesis import HealthCheck, settings

import tiny
from areno.ops import dispatch

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return cache(lambda variant: tiny.save(tmp_path_factory.mktemp(variant), variant))


@pytest.fixture(scope="session")
def ckpt(checkpoints):
    return checkpoints("qwen3")


@pytest.fixture
def own_ckpt(ckpt, tmp_path):
    """A copy that the test may edit."""
    return shutil.copytree(ckpt, tmp_path / "ckpt")


@pytest.fixture(params=["kernels", "reference"])
def backend(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(
            dispatch, "kernels_for", lambda _: dispatch.Kernels({}, frozenset(), "")
        )
    return request.param


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the published data in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def smollm():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"
