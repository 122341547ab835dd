"""Handling of stop signals, which must never interrupt an update or a save."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from areno.base.streams import terminal_has_closed
from areno.base.watchdog import SAME_SIGNAL_WITHIN_S

T = TypeVar("T")

_STOPS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@contextmanager
def stops_handled_by(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    """Routes stop signals to `handler`. A signal that is ignored, as under nohup, stays ignored,
    and so is the hang-up of a terminal that has closed."""

    def handle(number: int, frame: Any) -> None:
        if not (signal.Signals(number).name == "SIGHUP" and terminal_has_closed()):
            handler(number, frame)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in _STOPS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    restore.callback(signal.signal, number, signal.signal(number, handle))
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defers any stop signal until the block ends."""
    received: list[int] = []
    try:
        with stops_handled_by(lambda number, _: received.append(number)):
            yield
    finally:
        # The outer handler is called directly, or the watchdog would count the signal twice.
        if received and callable(outer := signal.getsignal(received[0])):
            outer(received[0], None)
        elif received:
            signal.raise_signal(received[0])


def result_of(future: Future[T]) -> T:
    """Returns the result of `future`. The wait is split into short spells, because a signal that
    another thread received would not interrupt one long wait."""
    while not wait([future], timeout=0.2).done:
        pass
    return future.result()


class StopRequests:
    """A run can resume exactly only between steps. So a step that has changed no weight is dropped,
    and one that has is finished first, unless a second signal comes."""

    def __init__(self, is_mid_step: Callable[[], bool]) -> None:
        self._is_mid_step = is_mid_step
        self._first_at: float | None = None

    def on_signal(self, *_: object) -> None:
        now = time.monotonic()
        if not self._is_mid_step() or now > (self._first_at or now) + SAME_SIGNAL_WITHIN_S:
            raise KeyboardInterrupt
        if self._first_at is None:
            self._first_at = now
            with suppress(OSError):  # a handler may have interrupted a write to any stream
                os.write(2, b"\nStopping after this step. A second signal stops it now.\n")

    def raise_if_any(self) -> None:
        if self._first_at is not None:
            raise KeyboardInterrupt
