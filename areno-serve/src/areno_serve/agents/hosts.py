"""A host runs each episode in a process of its own or, for debugging, on a thread of this one."""

import ctypes
import gc
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import psutil
from loky.backend import get_context

from areno.internal import end_marked, given_object, new_mark, run_as_usual, safe_environment
from areno.plugin import ArenoError, Failure
from areno_serve.agents.function import AgentFunction, AgentTask

_PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT
_SET_PARENT_DEATH_SIGNAL = 1  # Linux's prctl

Report = Callable[[int, Any], None]  # takes a task's number and its outcome, on any thread


class ThreadHost:
    can_kill = False

    def __init__(self, target: str, report: Report) -> None:
        self._agent, self._report = AgentFunction(target), report
        self.takes_batch = self._agent.takes_batch

    def start(self, number: int, task: AgentTask) -> None:
        own = pickle.loads(pickle.dumps(task))  # a copy, so the agent cannot edit the dataset
        threading.Thread(target=lambda: self._report(number, self._agent(own)), daemon=True).start()

    def stop(self, number: int) -> None:
        """Does nothing, as a thread cannot be killed. The agent ends when a request is refused."""

    def close(self) -> None:
        """Does nothing, because daemon threads end with the program."""


class ProcessHost:
    """This host runs a fork server, which imports the agent once and forks for each episode.

    An episode therefore starts in milliseconds. It can be killed together with every process that
    it started, and no other episode is affected.
    """

    can_kill = True

    def __init__(self, target: str, report: Report) -> None:
        try:
            agent = cloudpickle.dumps(given_object(target) or target)
        except Exception as error:
            raise ArenoError(
                f"The agent cannot be sent to another process: {error}. Make what it needs "
                "inside the function, or set agent_in_process=True."
            ) from error
        context = get_context("loky")  # loky does not run the user's main script again
        self._pipe, theirs = multiprocessing.Pipe()
        environment = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"} | new_mark()
        self._fork_server = context.Process(
            target=run_as_usual,
            args=(_run_fork_server, theirs, agent),
            env=environment | safe_environment(),
        )
        self._fork_server.start()
        theirs.close()
        self._closing = False
        try:
            greeting = self._pipe.recv()
            if isinstance(greeting, ArenoError):
                raise greeting
        except BaseException as error:
            self._fork_server.terminate()
            if isinstance(error, EOFError):
                raise ArenoError("The agent's process died while loading it.") from None
            raise
        self.takes_batch = bool(greeting)
        threading.Thread(target=self._listen, args=(report,), daemon=True).start()

    def start(self, number: int, task: AgentTask) -> None:
        self._send((number, cloudpickle.dumps(task)))

    def stop(self, number: int) -> None:
        self._send((number, None))

    def close(self) -> None:
        self._closing = True
        self._send(None)
        self._fork_server.join()

    def _send(self, message: Any) -> None:
        with suppress(OSError):  # `_listen` reports a fork server that has died
            self._pipe.send(message)

    def _listen(self, report: Report) -> None:
        with self._pipe, suppress(EOFError, OSError):
            while True:
                report(*self._pipe.recv())
        if not self._closing:
            report(-1, ArenoError("The process that starts episodes died. Is memory short?"))


def _run_fork_server(pipe: Connection, pickled_agent: bytes) -> None:
    os.setpgid(0, 0)  # out of reach of the terminal's Ctrl-C
    os.dup2(2, 1)  # what agents print must not mix with results
    try:
        agent = AgentFunction(pickle.loads(pickled_agent))
    except ArenoError as error:
        pipe.send(error)
        return
    pipe.send(agent.takes_batch)
    gc.freeze()  # or each child's collector would copy every page
    children: dict[Any, tuple[int, int]] = {}  # result pipe -> (task number, pid)

    def end(results: Any, has_ended: bool = False) -> int:
        _, pid = children.pop(results)
        results.close()
        if not has_ended:
            _kill_descendants(pid)
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        with suppress(EOFError, OSError):  # the run is gone, perhaps killed outright
            while True:
                # A child's own child may hold its pipe open after it has died.
                dead = [r for r, (_, pid) in children.items() if os.waitid(os.P_PID, pid, _PEEK)]
                for ready in dead or wait([pipe, *children], timeout=0.5):
                    if ready in children:
                        number, outcome = children[ready][0], _outcome(ready)
                        status = end(ready, has_ended=True)
                        died = Failure(
                            "agent crash", f"The agent's process died, with status {status}."
                        )
                        pipe.send((number, outcome[0] if outcome else died))
                    elif ready is pipe:
                        if (message := pipe.recv()) is None:
                            return
                        number, task = message
                        if task:
                            results, pid = _fork(agent, task, [pipe, *children])
                            children[results] = number, pid
                        for results in (
                            [] if task else [r for r, c in children.items() if c[0] == number]
                        ):
                            end(results)
    finally:
        _kill_descendants(os.getpid())  # including any that the agent's file started on import
        for results in list(children):
            end(results)
        end_marked()


def _kill_descendants(pid: int) -> None:
    """Kills every descendant of `pid`, even one that has left its process group."""
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _outcome(results: Any) -> list[Any]:
    with suppress(EOFError, OSError):
        return [results.recv()] if results.poll() else []
    return []


def _fork(
    agent: AgentFunction, pickled_task: bytes, inherited: list[Connection]
) -> tuple[Connection, int]:
    results, writer = multiprocessing.Pipe(duplex=False)
    if pid := os.fork():
        with suppress(OSError):  # parent and child both set the group, since either may run first
            os.setpgid(pid, pid)
        writer.close()
        return results, pid
    try:
        os.setpgid(0, 0)
        if prctl := getattr(ctypes.CDLL(None), "prctl", None):
            prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        os.nice(10)  # a busy tool must not take the model's cores
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for connection in (results, *inherited):
            connection.close()
        task = pickle.loads(pickled_task)
        random.seed(task.seed)
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed(task.seed % 2**32)
        outcome = agent(task)
        sys.stdout.flush()
        writer.send(outcome)
    finally:
        os._exit(1)
