"""Worker processes for users' code, which may hang, crash or take signals for itself."""

import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, TypeVar

from loky import BrokenProcessPool, ProcessPoolExecutor

T = TypeVar("T")
H = TypeVar("H")  # the object that each process holds


class ProcessDied(Exception):
    pass


class ProcessPool(Generic[H]):
    """Each worker holds what `build()` gave in it. One that overruns or dies is replaced.

    A worker is a pool of one, because a pool can only be killed whole. Workers start when they
    are first needed.
    """

    def __init__(self, size: int, build: Callable[[], H]) -> None:
        self._build = build
        self._threads = ThreadPoolExecutor(size, "areno-worker")
        self._idle: queue.LifoQueue[ProcessPoolExecutor] = queue.LifoQueue()
        self._alive: set[ProcessPoolExecutor] = set()
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Runs `job`, which may `call`, as soon as a worker is free for it."""
        return self._threads.submit(job)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
        for process in list(self._alive):
            self._kill(process)
        self._threads.shutdown()

    def call(self, function: Callable[[H], T], timeout: float | None = None) -> T:
        """Calls `function` on the object in a process. Raises `TimeoutError` or `ProcessDied`."""
        try:
            process, fresh = self._idle.get_nowait(), False
        except queue.Empty:
            process, fresh = self._start(), True
        try:
            if fresh:
                process.submit(_adopt, self._build).result()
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
            # The cores are the model's.
            environment = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
            process = ProcessPoolExecutor(
                1, initializer=detach, initargs=(os.getpid(),), env=environment
            )
            self._alive.add(process)
            return process

    def _kill(self, process: ProcessPoolExecutor) -> None:
        with suppress(KeyError):  # `close` and its driver may both get here
            self._alive.remove(process)
            process.shutdown(kill_workers=True)


def detach(parent: int) -> None:
    """Makes this process deaf to the terminal's Ctrl-C, and ends it and its children with
    `parent`, even if that is killed outright."""
    os.setsid()
    os.dup2(2, 1)  # what user code prints must not mix with results

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, 9)

    threading.Thread(target=watch, daemon=True).start()


_held: Any = None


def _adopt(build: Callable[[], Any]) -> None:
    global _held
    _held = build()


def _call(function: Callable[[Any], T]) -> T:
    return function(_held)
