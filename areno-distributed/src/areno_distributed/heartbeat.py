"""Heartbeats identify the rank that failed. A collective only fails or hangs, and names none."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from areno.internal import RankLost

# Silence is counted in beats and not by the clock, so that suspending every rank harms none.
_BEAT_S = 0.25
_BEATS_AFTER_A_FAULT = 12
_BEATS_TO_START = 480  # added to the timeout, as a rank imports modules before its first beat


def exit_with_error(reason: str) -> NoReturn:
    print(f"Error: {reason}", file=sys.stderr, flush=True)
    os._exit(1)


def start_heartbeat(store: Any, rank: int, timeout_s: float) -> Callable[[], None]:
    """Sends heartbeats from a rank other than 0, and ends the process if rank 0 is lost. Returns a
    function that stops both, after which the rank's silence or exit is no fault."""
    silence, stopped = 0, threading.Event()

    def give_up(reason: str) -> None:
        if not stopped.is_set():
            exit_with_error(f"Rank 0 {reason}, so rank {rank} stops.")

    def send() -> None:
        nonlocal silence
        try:
            while not stopped.is_set():
                store.add(f"beats/{rank}", 1)
                silence = 0
                time.sleep(_BEAT_S)
        except RuntimeError:
            give_up("died")

    def watch() -> None:
        nonlocal silence
        while (silence := silence + 1) * _BEAT_S < timeout_s:
            time.sleep(_BEAT_S)
        give_up("stopped answering")

    def leave() -> None:
        stopped.set()
        store.add(f"left/{rank}", 1)

    for loop in (send, watch):
        threading.Thread(target=loop, daemon=True).start()
    return leave


class HeartbeatMonitor:
    """The monitor runs on rank 0, and calls `on_loss` if a rank fails, dies or goes silent."""

    def __init__(
        self,
        store: Any,
        world_size: int,
        timeout_s: float,
        processes: Mapping[int, Any],
        on_loss: Callable[[str], None],
    ) -> None:
        self.failure: str | None = None
        self._store, self._ranks, self._processes = store, range(1, world_size), processes
        self._timeout_beats, self._on_loss = timeout_s / _BEAT_S, on_loss
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._monitor, daemon=True)
        self._thread.start()

    def have_all_joined(self) -> bool:
        if self.failure:
            raise RankLost(self.failure)
        return all(self._store.add(f"beats/{rank}", 0) for rank in self._ranks)

    def find_failure(self) -> str | None:
        """Waits briefly for the cause of a failed collective, and returns it if one is found."""
        self._timeout_beats = min(self._timeout_beats, _BEATS_AFTER_A_FAULT)
        self._ended.wait(2 * _BEATS_AFTER_A_FAULT * _BEAT_S)
        return self.failure

    def close(self) -> None:
        """Stops the monitor, and waits for any call of `on_loss` that is under way."""
        self._ended.set()
        self._thread.join()

    def _monitor(self) -> None:
        beats = dict.fromkeys(self._ranks, (0, 0))  # rank -> (beat count, when it last rose)
        for now in itertools.count():
            if self._ended.wait(_BEAT_S):
                return
            for rank in self._ranks:
                count = self._store.add(f"beats/{rank}", 0)
                # A rank that torchrun starts, perhaps on another machine, may join at any time.
                may_be_late = now < _BEATS_TO_START or rank not in self._processes
                if count != beats[rank][0] or (not count and may_be_late):
                    beats[rank] = count, now
                fault = self._fault(rank, now - beats[rank][1])
                if fault and not self._store.check([f"left/{rank}"]) and not self._ended.is_set():
                    self.failure = f"Rank {rank} {fault}"
                    self._ended.set()
                    self._on_loss(self.failure)
                    return

    def _fault(self, rank: int, silence: int) -> str | None:
        if self._store.check([f"errors/{rank}"]):
            return f"failed:\n{self._store.get(f'errors/{rank}').decode()}"
        if rank in self._processes and (status := self._processes[rank].exitcode) is not None:
            return f"died, with status {status}."
        if silence > self._timeout_beats:
            return f"has not answered for {silence * _BEAT_S:.0f} s (--worker-timeout-s)."
        return None
