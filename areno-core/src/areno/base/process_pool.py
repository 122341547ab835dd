"""A process pool isolates users' code, which may hang, crash or install signal handlers."""

import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, TextIO, TypeVar, cast

from loky import BrokenProcessPool, ProcessPoolExecutor

from areno.base.import_path import run_as_usual, safe_environment
from areno.base.orphans import end_marked, new_mark, when_orphaned
from areno.base.streams import ForgivingStream

T = TypeVar("T")
H = TypeVar("H")  # the object that each process holds


class ProcessDied(Exception):
    pass


class ProcessPool(Generic[H]):
    """Each worker process holds the result of `build()`, and is replaced if it times out or dies.

    Each worker is an executor of its own, because an executor can only be killed whole. Workers
    start when they are first needed.
    """

    def __init__(self, size: int, build: Callable[[], H]) -> None:
        self._build = build
        self._threads = ThreadPoolExecutor(size, "areno-worker")
        self._idle: queue.LifoQueue[ProcessPoolExecutor] = queue.LifoQueue()
        self._alive: dict[ProcessPoolExecutor, dict[str, str]] = {}  # each has its mark
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, task: Callable[[], T]) -> Future[T]:
        """Runs `task` on a thread as soon as a worker is free. The task may use `call`."""
        return self._threads.submit(task)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
        for process in list(self._alive):
            self._kill(process)
        self._threads.shutdown()

    def call(self, function: Callable[[H], T], timeout: float | None = None) -> T:
        """Calls `function` on a worker's object. Raises `TimeoutError` or `ProcessDied`."""
        try:
            process, fresh = self._idle.get_nowait(), False
        except queue.Empty:
            process, fresh = self._start(), True
        try:
            if fresh:
                process.submit(_initialise, self._build).result()
            result = process.submit(_call, function).result(timeout)
        except BaseException as error:
            self._kill(process)
            if isinstance(error, BrokenProcessPool):
                raise ProcessDied(str(error.__cause__ or error).strip()) from None
            raise
        self._idle.put(process)
        return result

    def _start(self) -> ProcessPoolExecutor:
        with self._lock:
            if self._closed:
                raise ProcessDied("The workers were closed.")
            # A worker gets one thread, to leave the cores to the model.
            environment = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
            mark = new_mark()
            process = ProcessPoolExecutor(
                1,
                initializer=run_as_usual,
                initargs=(detach, os.getpid()),
                env=environment | mark | safe_environment(),
            )
            self._alive[process] = mark
            return process

    def _kill(self, process: ProcessPoolExecutor) -> None:
        with suppress(KeyError):  # `close` and a failing `call` may both get here
            mark = self._alive.pop(process)
            process.shutdown(kill_workers=True)
            end_marked(mark)


def detach(parent: int) -> None:
    """Shields this process from the terminal's Ctrl-C, and ends it and its children when `parent`
    ends, even if `parent` is killed outright."""
    os.setsid()
    os.dup2(2, 1)  # what user code prints must not mix with results
    sys.stdout = sys.stderr = cast(TextIO, ForgivingStream(sys.stderr))

    def end() -> None:
        end_marked()
        os.killpg(0, 9)

    when_orphaned(parent, end)


_held: Any = None


def _initialise(build: Callable[[], Any]) -> None:
    global _held
    _held = build()


def _call(function: Callable[[Any], T]) -> T:
    return function(_held)
