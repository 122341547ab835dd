"""Rank 0's hold on the other ranks. Each has the same object, and a call runs on all of a crew."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from loky.backend import get_context
from torch.distributed.distributed_c10d import _abort_process_group

from areno.base.config import ArenoConfig
from areno.base.device import Placement
from areno.base.errors import ArenoError
from areno.base.plugins.registry import installed
from areno.base.signals import uninterrupted
from areno.distributed.group import Group
from areno.distributed.heartbeat import HeartbeatMonitor, RankLost, give_up, is_from_a_peer
from areno.distributed.launcher import launched_size
from areno.distributed.mesh import Mesh
from areno.distributed.rendezvous import assemble, host_store, tell_port
from areno.distributed.rpc import attempt, carry_out, hear, tell
from areno.distributed.worker_loop import run_worker, run_worker_if_launched

M = TypeVar("M")
_LAST_WORDS_S = 15


class WorkerGroup(Generic[M]):
    """A team of one: plain calls, so that a debugger and Ctrl-C work anywhere in them."""

    lost: str | None = None

    def __init__(self, build: Callable[[Mesh], M]) -> None:
        self.local = build(Mesh())

    def samplers(self, method: str, *arguments: Any) -> list[Any]:
        """Each rank's result, in order."""
        return [carry_out(self.local, method, arguments)]

    def trainers(
        self, method: str, *arguments: Any, while_waiting: Callable[[], Any] | None = None
    ) -> list[Any]:
        """Rank 0 calls `while_waiting` until they are done."""
        return self.samplers(method, *arguments)

    def everyone(self, method: str, *arguments: Any) -> list[Any]:
        return self.samplers(method, *arguments)

    def close(self) -> None:
        """There is no one to dismiss."""


class DistributedWorkerGroup(WorkerGroup[M]):
    def __init__(self, parallel: ArenoConfig, build: Callable[[Mesh], M]) -> None:
        if launched_size() not in (None, parallel.world_size):
            raise ArenoError(f"--world-size must be {launched_size()}, as torchrun started.")
        run_worker_if_launched()
        if dist.is_initialized():
            raise ArenoError("torch.distributed is in use here already. Close the other Trainer.")
        self._parallel, self._threads = parallel, torch.get_num_threads()
        self._on_gpu = Placement.of(parallel.runtime).on_gpu
        self._last_words: threading.Timer | None = None
        self._processes: dict[int, Any] = {}
        self._helper = ThreadPoolExecutor(1, "trainers")
        self._store, port = host_store(everywhere=bool(launched_size()))
        self._store.set("plan", _pickled((parallel, build, installed().registered_by_hand())))
        self._watch = HeartbeatMonitor(
            self._store,
            parallel.world_size,
            parallel.worker_timeout_s,
            self._processes,
            self._on_loss,
        )
        try:
            with self._guarded(), _on_loopback(not launched_size()):
                self._gather(port)
                mesh, self._lines = assemble(self._store, 0, parallel)
            self.local = build(mesh)
        except BaseException:
            self.lost = self.lost or "The ranks did not start."
            self.close()
            raise

    @uninterrupted()
    def samplers(self, method: str, *arguments: Any) -> list[Any]:
        order = _pickled((method, arguments))
        with self._guarded():
            hear(self._lines[0], order)
            results = tell(
                self._lines[0], attempt(lambda: carry_out(self.local, method, arguments))
            )
        return _unless_failed(results)

    @uninterrupted()
    def trainers(
        self, method: str, *arguments: Any, while_waiting: Callable[[], Any] | None = None
    ) -> list[Any]:
        if not self._parallel.rollout_devices:
            return self.samplers(method, *arguments)
        call = self._helper.submit(self._from_afar, self._lines[1], _pickled((method, arguments)))
        try:
            while while_waiting and not call.done():
                while_waiting()
        finally:
            results = call.result()
        return _unless_failed(results)

    @uninterrupted()
    def everyone(self, method: str, *arguments: Any) -> list[Any]:
        if not self._parallel.rollout_devices:
            return self.samplers(method, *arguments)
        call = self._helper.submit(self._from_afar, self._lines[1], _pickled((method, arguments)))
        try:
            own = self.samplers(method, *arguments)
        finally:
            others = call.result()
        return own + _unless_failed(others)

    @uninterrupted()
    def close(self) -> None:
        self._watch.close()
        if self._last_words and not launched_size():
            self._last_words.cancel()
        with suppress(RuntimeError):
            for line in () if self.lost else self._lines:
                tell(line, hear(line, None))
        if dist.is_initialized() and self._on_gpu:
            # NCCL ends in order only while the others are there to end with it.
            (_abort_process_group if self.lost else dist.destroy_process_group)()
        self.lost = self.lost or "The ranks have been dismissed."
        self._kill()
        self._helper.shutdown()
        if dist.is_initialized():
            dist.destroy_process_group()
        torch.set_num_threads(self._threads)

    def _gather(self, port: int) -> None:
        if launched_size():
            tell_port(port, self._parallel.world_size, self._watch.have_all_come)
            return
        for rank in range(1, self._parallel.world_size):
            # Not the standard library's spawn, which would run the user's script again.
            process = get_context("loky").Process(
                target=run_worker, args=(rank, "127.0.0.1", port, os.getpid()), daemon=True
            )
            process.start()
            self._processes[rank] = process
        while not self._watch.have_all_come():
            time.sleep(0.05)

    def _from_afar(self, line: Group, order: bytes) -> list[Any]:
        with self._guarded():
            hear(line, order)
            return tell(line, None)[1:]

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Any error in here leaves the ranks out of step for good."""
        if self.lost:
            raise RankLost(self.lost)
        try:
            yield
        except BaseException as error:
            verdict = self._watch.blame() if is_from_a_peer(error) else self._watch.verdict
            self._watch.close()
            self.lost = verdict or f"Rank 0 failed: {error!r}"
            self._kill()
            if verdict:
                raise RankLost(verdict) from None
            raise

    def _on_loss(self, verdict: str) -> None:
        self.lost = verdict
        self._kill()  # which also ends any collective that rank 0 is waiting in
        # A launcher's ranks are not ours to kill, and NCCL waits even for a dead one.
        if launched_size() or self._on_gpu:
            timer = self._last_words = threading.Timer(_LAST_WORDS_S, give_up, [verdict])
            timer.daemon = True
            timer.start()

    def _kill(self) -> None:
        for process in list(self._processes.values()):
            if process.exitcode is None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
            process.join()


def _pickled(content: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(content))
    except Exception as error:
        raise ArenoError(f"A loss or plugin cannot be sent to the other ranks: {error}") from error


def _unless_failed(results: list[Any]) -> list[Any]:
    if fault := next((result for result in results if isinstance(result, Exception)), None):
        raise fault
    return results


@contextmanager
def _on_loopback(wanted: bool) -> Iterator[None]:
    """Orders are pickles, so on one machine nothing else may reach the ranks' sockets."""
    name = "GLOO_SOCKET_IFNAME"
    if not wanted or name in os.environ:
        yield
        return
    os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
    try:
        yield
    finally:
        del os.environ[name]
