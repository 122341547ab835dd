"""Starts ranks, reward workers and agents as forks of one process that has imported
what they need, which saves most of a test's time. Tests marked `spawns`, and those that run `areno`
as a process of its own, start them as a user's run does."""

import os
import sys
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess
from unittest.mock import patch

import psutil

_PATH = os.pathsep.join(sys.path)  # before any test adds to it


class Context(ForkServerContext):
    def Process(self, target, args, daemon=None, env=None):
        # Python 3.11's server does not take this process's sys.path.
        with patch.dict(os.environ, PYTHONPATH=_PATH):
            forkserver.ensure_running()
        environment = {**os.environ, **(env or {})}
        return ForkServerProcess(
            target=_run, args=(environment, os.getpid(), target, args), daemon=daemon
        )


def _run(environment, starter, target, args):
    assert "helpers.preloaded" in sys.modules  # the server passes over an import that fails
    os.environ.clear()
    os.environ.update(environment)
    if threads := environment.get("OMP_NUM_THREADS"):  # torch read it before the fork
        sys.modules["torch"].set_num_threads(int(threads))
    server = os.getppid()
    # They end with the process that started them, which they take to be their parent.
    os.getppid = lambda: starter if psutil.pid_exists(starter) else server
    target(*args)


CONTEXT = Context()
CONTEXT.set_forkserver_preload(["helpers.preloaded"])
