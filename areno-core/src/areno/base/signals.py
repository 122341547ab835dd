"""Handling of stop signals, which must never interrupt an update or a save."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from areno.base.streams import terminal_has_closed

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
