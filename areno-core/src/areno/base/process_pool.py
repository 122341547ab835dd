"""Worker processes for users' code, which may hang, crash or take signals for itself."""

import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from loky import BrokenProcessPool, ProcessPoolExecutor

T = TypeVar("T")


class ProcessDied(Exception):
    pass


class ProcessPool:
    """Each worker holds what `build()` gave in it. One that overruns or dies is replaced.

    A worker is a pool of one, because a pool can only be killed whole. Workers start when they
    are first needed.
    """

    def __init__(self, size: int, build: Callable[[], Any]) -> None:
        self._build = build
        self._drivers = ThreadPoolExecutor(size, "areno-worker")
        self._idle: queue.LifoQueue[ProcessPoolExecutor] = queue.LifoQueue()
        self._alive: set[ProcessPoolExecutor] = set()
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Runs `job`, which may `call`, as soon as a worker is free for it."""
        return self._drivers.submit(job)

    def close(self) -> None:
        self._drivers.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
        for worker in list(self._alive):
            self._kill(worker)
        self._drivers.shutdown()

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Calls a method of a worker's object. It may raise `TimeoutError` or `ProcessDied`."""
        try:
            worker, fresh = self._idle.get_nowait(), False
        except queue.Empty:
            worker, fresh = self._start(), True
        try:
            if fresh:
                worker.submit(_adopt, self._build).result()
            result = worker.submit(_call, method, arguments).result(timeout)
        except BaseException as error:
            self._kill(worker)
            if isinstance(error, BrokenProcessPool):
                raise ProcessDied(str(error.__cause__ or error).strip()) from None
            raise
        self._idle.put(worker)
        return result

    def _start(self) -> ProcessPoolExecutor:
        with self._lock:
            if self._closed:
                raise ProcessDied("The workers were closed.")
            # The cores are the model's.
            environment = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
            worker = ProcessPoolExecutor(
                1, initializer=detach, initargs=(os.getpid(),), env=environment
            )
            self._alive.add(worker)
            return worker

    def _kill(self, worker: ProcessPoolExecutor) -> None:
        with suppress(KeyError):  # `close` and its driver may both get here
            self._alive.remove(worker)
            worker.shutdown(kill_workers=True)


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


def _call(method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_held, method)(*arguments)
