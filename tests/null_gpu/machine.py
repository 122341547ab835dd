"""Runs commands on a machine with null GPUs, and fails any that breaks a rule."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from null_gpu.log import Log
from null_gpu.rules import broken_rules

_POLL_S = 0.2
# tests/conftest.py sets these, to keep the other tests off a GPU.
_FOR_THE_CPU = "CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET", "ARENO_CPU_FLOAT32"
# With these, torch calls no cuDNN function that the driver lacks.
_SIMPLE_CUDNN = {"TORCH_CUDNN_V8_API_DISABLED": "1", "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1"}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "0"}


class BrokenRule(AssertionError):
    pass


@dataclass
class Run:
    process: subprocess.Popen
    path: Path
    resident_bytes: int = 0  # the peak of all its processes together, sampled while it is awaited

    @property
    def log(self) -> Log:
        return Log(self.path.read_text(errors="replace"))

    def wait(self) -> None:
        while self.process.poll() is None:
            self.resident_bytes = max(self.resident_bytes, sum(map(_resident, self._processes())))
            time.sleep(_POLL_S)

    def url(self) -> str:
        """Waits until the run serves, and returns its address."""
        while not (serving := re.search(r"Serving .*(http://\S+)/v1\n", self.log.output)):
            assert self.process.poll() is None, "It ended before it served."
            time.sleep(_POLL_S)
        return serving[1]

    def kill(self) -> None:
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def _processes(self) -> list[psutil.Process]:
        if self.process.poll() is not None:  # its id may be another process's by now
            return []
        own = psutil.Process(self.process.pid)
        return [own, *own.children(recursive=True)]


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0


@dataclass
class Machine:
    work: Path  # with torch, the driver and Triton's cache
    folder: Path  # where commands run
    card: str
    gpus: int = 1
    endless_replies: bool = False  # or else a reply ends after 256 tokens, on average
    runs: list[Run] = field(default_factory=list)

    def train(self, flags: str, steps: Sequence[int] = (1, 2)) -> Log:
        """Runs `areno train`, which must take these steps on the GPU, with Triton's kernels."""
        log = self.areno(f"train {flags}").log
        assert log.steps == [*steps] and log.count("kernel")
        return log

    def areno(self, line: str) -> Run:
        return self.python(f"-m areno {line}")

    def python(self, line: str) -> Run:
        with self.started(line) as run:
            return run

    @contextmanager
    def started(self, line: str) -> Iterator[Run]:
        """Starts Python with the arguments in `line`. After the block, it waits for the end."""
        path = self.folder / f"{len(self.runs)}.log"
        with path.open("a") as file:
            process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", *shlex.split(line)],
                cwd=self.folder,
                env=self._variables(path),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        self.runs.append(run := Run(process, path))
        try:
            yield run
            run.wait()
        finally:
            run.kill()
            print(f"$ python {line}\n{run.log.output[-3000:]}")  # pytest shows it after a failure
            if broken := broken_rules(run.log):
                raise BrokenRule("\n".join([*broken, f"See {path}"]))
        assert process.returncode == 0, f"It ended with status {process.returncode}. See {path}"

    def _variables(self, log: Path) -> dict[str, str]:
        driver, hidden = self.work / "stub", Path(__file__).with_name("hidden")
        own = {
            "NULL_GPU_CARD": self.card,
            "NULL_GPU_COUNT": self.gpus,
            "NULL_GPU_LOG": log,
            "LD_PRELOAD": driver / "libcuda.so.1",
            "LD_LIBRARY_PATH": driver,
            "TRITON_LIBCUDA_PATH": driver,
            "TRITON_CACHE_DIR": self.work / "triton",
            "PYTHONPATH": f"{self.work / 'site'}{os.pathsep}{hidden}",
            "PYTHONUNBUFFERED": 1,  # so that the output keeps its place among the driver's lines
            "OMP_NUM_THREADS": 1,
        }
        own |= {"NULL_GPU_ENDLESS_REPLIES": 1} if self.endless_replies else {}
        inherited = {name: value for name, value in os.environ.items() if name not in _FOR_THE_CPU}
        return inherited | _SIMPLE_CUDNN | _OFFLINE | {name: str(own[name]) for name in own}
