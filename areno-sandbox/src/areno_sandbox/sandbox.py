"""Runs programs in confined processes, and ends those that pass a limit."""

import json
import marshal
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from areno_sandbox.policy import NoSandbox, call_filter, file_rules, package_folders

MAX_OUTPUT_BYTES = 16 << 20
MAX_THREADS = 32
# The limit is on processor time, so that a busy machine fails no program. One that only waits is
# ended after this many times as long.
_CLOCK_FACTOR = 3
_POLL_S = 0.02
_START = "import sys; sys.path.append(sys.argv.pop()); from guest.main import main; main()"
_PYTHON = (sys.executable, "-S", "-P", "-X", "utf8", "-c", _START)
_VARIABLES = {"PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "1", "OMP_NUM_THREADS": "1"}


class Limits(BaseModel, extra="forbid", frozen=True):
    seconds: int = Field(5, ge=1, le=3600)  # of processor time
    memory_mb: int = Field(1024, ge=64, le=1 << 20)
    packages: bool = False  # whether installed packages can be imported


class SandboxFault(RuntimeError):
    """The sandbox did not start, which says nothing about the program."""


@dataclass(frozen=True)
class Outcome:
    output: str
    errors: str
    status: int
    limit: str  # says which limit ended it, if one did


@dataclass(frozen=True)
class Guest:
    process: subprocess.Popen[bytes]
    confined: FileIO  # it writes a byte here before it runs anything
    output: FileIO
    errors: FileIO


class Sandbox:
    def __init__(self, limits: Limits | None = None) -> None:
        """Raises `NoSandbox` unless a program can be confined on this machine."""
        self.limits = limits or Limits()
        self._too_slow = f"It took more than {self.limits.seconds} s."
        self._packages = package_folders() if self.limits.packages else []
        self._ruleset, self._filter = file_rules(self._packages), call_filter()
        try:
            trial = self.run("import math")
        except (SandboxFault, OSError) as error:
            raise NoSandbox(f"it does not start here ({error})") from None
        if trial.status:
            raise NoSandbox(f"Python does not work in it ({trial.limit or trial.errors.strip()})")

    def run(self, code: str, stdin: str = "", shows_value: bool = False) -> Outcome:
        """Runs a script. With `shows_value`, a last expression is printed, as in a notebook."""
        with self._started("run", {"code": code, "shows_value": shows_value}, stdin) as guest:
            return self._finish(guest)

    def check(self, code: str, tests: dict[str, Any]) -> tuple[int, str]:
        """Returns how many of the tests pass, and the first failure.

        The tests run in a second sandbox, and call the program through pipes. So the program never
        holds an expected result, or the report.
        """
        with ExitStack() as stack:
            report = stack.enter_context(_memory_file())
            with _pipe() as (calls_in, calls_out), _pipe() as (results_in, results_out):
                serving = self._started("serve", {"code": code}, files=[calls_in, results_out])
                program = stack.enter_context(serving)
                checking = self._started("check", tests, files=[results_in, calls_out, report])
                checker = stack.enter_context(checking)
            outcome = self._finish(checker, program)
            if not (outcome.status or outcome.limit) and (text := _text_of(report)):
                passed, failure = json.loads(text)
                return passed, failure
            is_slow = program.process.returncode == -signal.SIGXCPU
            ended = self._too_slow if is_slow else "It exited before the tests had finished."
            return 0, outcome.limit or ended

    @contextmanager
    def _started(
        self, role: str, task: dict[str, Any], stdin: str = "", files: Sequence[FileIO] = ()
    ) -> Iterator[Guest]:
        with ExitStack() as stack:
            confined, output, errors = (stack.enter_context(_memory_file()) for _ in range(3))
            confinement = {
                "parent": os.getpid(),
                "ruleset": self._ruleset.fileno(),
                "call_filter": self._filter,
                "seconds": self.limits.seconds,
                "memory_bytes": self.limits.memory_mb << 20,
                "output_bytes": MAX_OUTPUT_BYTES,
                "confined": confined.fileno(),
            }
            task = task | {"files": [each.fileno() for each in files]}
            orders = marshal.dumps((confinement, self._packages, role, task))
            given = stack.enter_context(_memory_file(orders))
            loader = {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"}
            process = subprocess.Popen(
                [*_PYTHON, str(given.fileno()), str(Path(__file__).parent)],
                stdin=stack.enter_context(_memory_file(stdin.encode(errors="replace"))),
                stdout=output,
                stderr=errors,
                pass_fds=[each.fileno() for each in (given, confined, self._ruleset, *files)],
                env=_VARIABLES | loader,
                cwd="/",
                start_new_session=True,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            yield Guest(process, confined, output, errors)

    def _finish(self, guest: Guest, *others: Guest) -> Outcome:
        """Waits until `guest` ends or any of them passes a limit, and then ends them all."""
        guests, limit = (guest, *others), ""
        deadline = time.monotonic() + _CLOCK_FACTOR * self.limits.seconds
        with FileIO(os.pidfd_open(guest.process.pid)) as ending:
            (watch := select.poll()).register(ending, select.POLLIN)
            while not (limit or watch.poll(1000 * _POLL_S)):
                if time.monotonic() > deadline:
                    limit = self._too_slow
                if any(_threads_of(each.process) > MAX_THREADS for each in guests):
                    limit = f"It started more than {MAX_THREADS} threads."
        for each in guests:
            each.process.kill()
            each.process.wait()
        for each in guests:
            if not _text_of(each.confined):
                cause = last_line(_text_of(each.errors))
                raise SandboxFault(cause or f"exit status {each.process.returncode}")
            sizes = (file.seek(0, os.SEEK_END) for file in (each.output, each.errors))
            if max(sizes) >= MAX_OUTPUT_BYTES:
                limit = f"It printed more than {MAX_OUTPUT_BYTES >> 20} MB."
        status = guest.process.returncode
        if not limit and -status in (signal.SIGXCPU, signal.SIGKILL):  # it may ignore the first
            limit = self._too_slow
        return Outcome(_text_of(guest.output), _text_of(guest.errors), status, limit)


def last_line(errors: str) -> str:
    return errors.strip().rpartition("\n")[2]


def _threads_of(process: subprocess.Popen[bytes]) -> int:
    return len(os.listdir(f"/proc/{process.pid}/task"))  # noqa: PTH208


def _memory_file(content: bytes = b"") -> FileIO:
    file = FileIO(os.memfd_create("sandbox"), "r+")
    file.write(content)
    file.seek(0)
    return file


@contextmanager
def _pipe() -> Iterator[tuple[FileIO, FileIO]]:
    source, sink = os.pipe()
    with FileIO(source) as reading, FileIO(sink, "w") as writing:
        yield reading, writing


def _text_of(file: FileIO) -> str:
    file.seek(0)
    return file.readall().decode(errors="replace")
