"""The environment of every test, and the fixtures that many use."""

import gc
import os
import shutil
import signal
import uuid
from functools import cache, partial
from importlib import import_module
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
os.environ["LANGSMITH_TRACING"] = "false"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["ARENO_CPU_FLOAT32"] = "1"  # or results would depend on the processor
# `make gpu-check` sets it to cuda, for tests/kernels/gpu. Otherwise no test uses a GPU.
if os.environ.setdefault("TEST_DEVICE", "cpu") != "cuda":
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

import pytest
from hypothesis import HealthCheck, settings

from areno.base import process_pool
from areno.ops import dispatch
from areno.plugins.registry import hints, installed
from areno.trainer import worker
from areno_kernels.cpu import native
from areno_sandbox.policy import NoSandbox
from areno_sandbox.sandbox import Limits, Sandbox
from helpers import families, forked, tiny
from helpers.commands import GROUP_REWARD, write_rows

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]


def pytest_collection_finish():
    # A shell's background job starts with it ignored, and a run would then ignore it too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.collect()
    gc.freeze()  # or each later collection walks all of torch and transformers


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


def pytest_itemcollected(item):
    """For `-k cpu`."""
    if os.environ["TEST_DEVICE"] != "cuda" and not item.get_closest_marker("needs_gpu"):
        item.extra_keyword_matches.add("cpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_gpu") and os.environ["TEST_DEVICE"] != "cuda":
        pytest.skip("needs a GPU: see `make gpu-check`")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("must_run"):
        report.outcome, report.longrepr = "failed", f"This test must run. {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def process_start(request, monkeypatch):
    """Forks ranks, reward workers and agents from a warm process, unless the test `spawns`."""
    if not request.node.get_closest_marker("spawns"):
        for module in ("areno_distributed.worker_group", "areno_serve.agents.hosts"):
            monkeypatch.setattr(f"{module}.get_context", lambda _: forked.CONTEXT)
        pool = partial(process_pool.ProcessPoolExecutor, context=forked.CONTEXT)
        monkeypatch.setattr(process_pool, "ProcessPoolExecutor", pool)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return cache(lambda variant: tiny.save(tmp_path_factory.mktemp(variant), variant))


@pytest.fixture(scope="session")
def ckpt(checkpoints):
    return checkpoints("qwen3")


@pytest.fixture(scope="session")
def byte_ckpt(tmp_path_factory):
    return tiny.save_bytes(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    return cache(lambda name, *how: families.save(tmp_path_factory.mktemp("family"), name, *how))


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


@pytest.fixture
def bf16_products(monkeypatch):
    """Makes the kernels multiply in bf16: with the processor's instruction, or by emulating it."""
    library = native.library
    if not library.multiplies_bf16:
        library = native.Library([*native.built_targets().values()][-1])
        library.multiplies_bf16 = True
    monkeypatch.setattr(native, "library", library)
    return library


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


@pytest.fixture
def project(tmp_path, ckpt, monkeypatch):
    rows = [{"prompt": f"question {number}", "answer": "007"} for number in range(10)]
    write_rows(tmp_path / "rows.jsonl", rows)
    (tmp_path / "reward.py").write_text(GROUP_REWARD)
    (tmp_path / "recipe.toml").write_text(
        f'ckpt = "{ckpt}"\ndataset_path = "rows.jsonl"\nreward_fn_path = "reward.py"\n'
        'save_path = "out"\nmax_new_tokens = 4\nlr = 1e-2\nlr_decay_steps = 1000\n'
    )
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def sandbox():
    try:
        return Sandbox(Limits(seconds=1, memory_mb=256))
    except NoSandbox as error:
        if "not Linux" in str(error) or "no Landlock" in str(error):
            pytest.skip(str(error))
        raise


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(worker, "load_model", lambda *_: pytest.fail("the weights were loaded"))


@pytest.fixture
def with_template(family, shared, tmp_path):
    """Makes a copy of a family's tiny checkpoint that has its published chat template."""
    return lambda name: families.with_real_template(
        family(name, True), tmp_path / name, name, shared
    )


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution with one plugin module on the path, until the test ends."""
    import_module("areno.cli.train")  # it makes its flags once, and must not keep this plugin's

    def install(distribution, source, entry_name=None):
        module = f"plugin_{uuid.uuid4().hex}"
        (tmp_path / f"{module}.py").write_text(source.replace("THIS_MODULE", module))
        info = tmp_path / f"{distribution}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[areno]\n{entry_name or distribution} = {module}")
        monkeypatch.syspath_prepend(tmp_path)
        installed.cache_clear()

    yield install
    installed.cache_clear()


@pytest.fixture(scope="session", autouse=True)
def default_drafter():
    """Drafting follows the clock, and some tests count passes. So in this process it is off unless
    a test asks for it. Returns the real default."""
    name, hints()["default_drafter"] = hints()["default_drafter"], "none"
    return name
