"""Rank 0's side of several ranks: starts them, sends them commands and ends them."""

import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from loky.backend import get_context
from torch.distributed.distributed_c10d import _abort_process_group

from areno.internal import (
    ArenoConfig,
    Launcher,
    Mesh,
    Placement,
    RankLost,
    WorkerGroup,
    installed,
    run_as_usual,
    safe_environment,
    uninterrupted,
)
from areno.plugin import ArenoError
from areno_distributed.collectives import CollectiveError, is_in_collective
from areno_distributed.heartbeat import HeartbeatMonitor, exit_with_error
from areno_distributed.link import Link
from areno_distributed.rendezvous import (
    announce_port,
    connect_to_store,
    host_store,
    join_process_groups,
)
from areno_distributed.rpc import broadcast_command, gather_results, pickled, result_or_error
from areno_distributed.worker_loop import run_worker

W = TypeVar("W")
P = ParamSpec("P")
R = TypeVar("R")
Method = Callable[Concatenate[W, P], R]
_EXIT_DELAY_S = 15


class DistributedWorkerGroup(WorkerGroup[W]):
    """Starts a worker on each rank, or joins those that a launcher has started."""

    def __init__(self, config: ArenoConfig, build: Callable[[Mesh], W]) -> None:
        if Launcher.world_size() not in (None, config.world_size):
            raise ArenoError(
                f"--world-size must be {Launcher.world_size()}, as the launcher started."
            )
        if dist.is_initialized() and not Launcher.is_host():
            raise ArenoError("torch.distributed is in use here already. Close the other Trainer.")
        self.commands_sent = 0
        self.arrived: deque[tuple[int, Any]] = deque()  # the replicas' messages, with their numbers
        self.on_arrival = lambda: None
        self._links: dict[int, Link] = {}
        self._config, self._threads = config, torch.get_num_threads()
        self._on_gpu = Placement.of(config.runtime).on_gpu
        self._need_not_exit = threading.Event()
        self._processes: dict[int, Any] = {}
        self._helper = ThreadPoolExecutor(1, "trainers")
        self._store, port = host_store(everywhere=bool(Launcher.world_size()))
        self._store.set("plan", pickled((config, build, installed().registered_by_hand())))
        # A wait for a key blocks its whole connection, so the monitor has one to itself.
        beats = connect_to_store(self._store.host, port)
        self._monitor = HeartbeatMonitor(
            beats, config.world_size, config.worker_timeout_s, self._processes, self._on_loss
        )
        try:
            with self._guarded(), _on_loopback(not Launcher.world_size()):
                self._start_workers(port)
                self._mesh, channels = join_process_groups(self._store, 0, config)
            self._command_groups = channels.commands
            for replica in range(1, channels.leaders.size):
                deliver = partial(self._deliver, replica)
                self._links[replica] = Link(channels.leaders, replica, deliver)
            self.local = build(self._mesh)
        except BaseException:
            self.lost = self.lost or "The ranks did not start."
            self.close()
            raise

    def on_samplers(self, method: Method[W, P, R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        group, command = self._command_groups[0], pickled((method, args, kwargs))
        with uninterrupted():
            with self._guarded():
                self._announce_command()
                broadcast_command(group, command)
                own = result_or_error(lambda: method(self.local, *args, **kwargs))
                results = gather_results(group, own)
            return _unless_failed(results)

    def on_own_replica(self, method: Method[W, P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        if self._mesh.tp.size == 1:
            return method(self.local, *args, **kwargs)
        with uninterrupted():
            with self._guarded():
                broadcast_command(self._mesh.tp, pickled((method, args, kwargs)))
                own = result_or_error(lambda: method(self.local, *args, **kwargs))
            return _unless_failed([own])[0]

    def post(self, replica: int, message: Any) -> None:
        """Sends `message` to the leader of `replica`. Its messages appear in `arrived`."""
        with uninterrupted(), self._guarded():
            self._links[replica].send(message)

    def on_trainers(
        self,
        while_waiting: Callable[[], None] | None,
        method: Method[W, P, R],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[R]:
        if not self._config.rollout_devices:
            return self.on_samplers(method, *args, **kwargs)
        with uninterrupted():
            call = self._helper.submit(self._send_to_trainers, pickled((method, args, kwargs)))
            try:
                while while_waiting and not call.done():
                    while_waiting()
            finally:
                results = call.result()
            return _unless_failed(results)

    def on_all(self, method: Method[W, P, R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        if not self._config.rollout_devices:
            return self.on_samplers(method, *args, **kwargs)
        with uninterrupted():
            call = self._helper.submit(self._send_to_trainers, pickled((method, args, kwargs)))
            try:
                own = self.on_samplers(method, *args, **kwargs)
            finally:
                others = call.result()
            return own + _unless_failed(others)

    @contextmanager
    def updating(
        self, while_waiting: Callable[[], None] | None
    ) -> Iterator[Callable[[], None] | None]:
        if not self._config.rollout_devices:
            yield None
            return
        errors: list[Exception] = []

        def deferring_errors() -> None:
            if errors or not while_waiting:
                time.sleep(0.01)
                return
            try:
                while_waiting()
            except Exception as error:
                errors.append(error)

        with uninterrupted():  # the trainers' update must still be relayed and counted
            yield deferring_errors
            if errors:
                raise errors[0]

    @uninterrupted()
    def close(self, free_graphs: Callable[[W], None] | None = None) -> None:
        if free_graphs and self._on_gpu and self._config.tp_size > 1:
            with suppress(RankLost, CollectiveError):
                self.on_all(free_graphs)
        if not self.lost:
            with suppress(RuntimeError):
                self._dismiss()
        self._monitor.close()
        if not (Launcher.world_size() and self._monitor.failure):
            self._need_not_exit.set()
        is_ours = dist.is_initialized() and not Launcher.is_host()
        if is_ours and self._on_gpu:
            # NCCL shuts down cleanly only while the other ranks are alive to shut down too.
            (_abort_process_group if self.lost else dist.destroy_process_group)()
        self.lost = self.lost or "The ranks have been dismissed."
        self._kill()
        self._helper.shutdown()
        for link in self._links.values():
            link.wait_until_closed()
        if is_ours and dist.is_initialized():
            dist.destroy_process_group()
        Launcher.has_own_group = False
        torch.set_num_threads(self._threads)

    def _announce_command(self) -> None:
        """Tells every rank that samples to leave off generating, and to wait for a command."""
        self.commands_sent += 1
        for link in self._links.values():
            link.send(None)
        broadcast_command(self._mesh.tp, None)

    def _dismiss(self) -> None:
        self._announce_command()
        for link in self._links.values():
            link.hang_up()
        for group in self._command_groups:
            gather_results(group, broadcast_command(group, None))

    def _deliver(self, replica: int, message: Any) -> None:
        self.arrived.append((replica, message))
        self.on_arrival()

    def _start_workers(self, port: int) -> None:
        if Launcher.world_size():
            announce_port(port, self._config.world_size, self._monitor.have_all_joined)
            return
        for rank in range(1, self._config.world_size):
            # The standard library's spawn would run the user's script again, and loky's does not.
            process = get_context("loky").Process(
                target=run_as_usual,
                args=(run_worker, rank, "127.0.0.1", port, os.getpid()),
                daemon=True,
                env=safe_environment(),
            )
            process.start()
            self._processes[rank] = process
        while not self._monitor.have_all_joined():
            time.sleep(0.05)

    def _send_to_trainers(self, command: bytes) -> list[Any]:
        with self._guarded():
            broadcast_command(self._command_groups[1], command)
            return gather_results(self._command_groups[1], None)[1:]

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Marks the group as lost on any error in the block, which leaves the ranks out of sync."""
        if self.lost:
            raise RankLost(self.lost)
        try:
            yield
        except BaseException as error:
            is_remote = isinstance(error, CollectiveError)
            failure = self._monitor.find_failure() if is_remote else self._monitor.failure
            self._monitor.close()
            self._on_loss(failure or f"Rank 0 failed: {error!r}")
            if failure:
                raise RankLost(failure) from None
            raise

    def _on_loss(self, failure: str) -> None:
        self.lost = failure
        threading.Thread(target=self._exit_if_stuck, args=[failure], daemon=True).start()
        self._kill()  # which ends most of the collectives that rank 0 can be waiting in

    def _exit_if_stuck(self, failure: str) -> None:
        """Ends the process after a delay, as nothing can interrupt a collective. We cannot kill
        torchrun's ranks, and NCCL waits even for a dead rank. So does Gloo, if the rank had yet to
        connect or if a send to it was already queued."""
        if self._need_not_exit.wait(_EXIT_DELAY_S):
            return
        if is_in_collective() or (
            self._monitor.failure and (Launcher.world_size() or self._on_gpu)
        ):
            exit_with_error(failure)

    def _kill(self) -> None:
        for process in list(self._processes.values()):
            if process.exitcode is None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
            process.join()


def _unless_failed(results: list[Any]) -> list[Any]:
    if fault := next((result for result in results if isinstance(result, Exception)), None):
        raise fault
    return results


@contextmanager
def _on_loopback(wanted: bool) -> Iterator[None]:
    """Binds Gloo to loopback. Commands are pickles, so no other machine may reach the sockets."""
    name = "GLOO_SOCKET_IFNAME"
    if not wanted or name in os.environ:
        yield
        return
    os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
    try:
        yield
    finally:
        del os.environ[name]
