"""This module decides what a stop signal does while a run trains."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from areno.base.watchdog import SAME_SIGNAL_WITHIN_S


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
