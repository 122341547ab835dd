"""Cleanup of the processes that a worker started, including those that detached from it.

A background job may leave its parent, its process group and its session. It still inherits the
environment, so each worker is given a variable with a value of its own.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress

import psutil

_VARIABLE = "STARTED_UNDER_ARENO_WORKER"


def new_mark() -> dict[str, str]:
    """Returns the addition to a new worker's environment."""
    return {_VARIABLE: uuid.uuid4().hex}


def end_marked(mark: Mapping[str, str] = os.environ) -> None:
    """Kills every other process that has `mark`, which in a worker defaults to its own."""
    for process in psutil.process_iter() if _VARIABLE in mark else ():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(_VARIABLE) == mark[_VARIABLE]:
                process.kill()


def when_orphaned(parent: int, end: Callable[[], None]) -> None:
    """Calls `end` on a thread of its own once `parent` has ended, even if it is killed outright."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        end()

    threading.Thread(target=watch, daemon=True).start()
