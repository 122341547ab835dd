"""Output streams that survive a closed terminal or a broken pipe."""

import os
import time
from contextlib import suppress
from typing import Any, TextIO

_TERMINALS = [descriptor for descriptor in range(3) if os.isatty(descriptor)]


def discard(descriptor: int) -> None:
    """Points `descriptor` at the null device, so that nobody's later writes to it fail."""
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, descriptor)
    os.close(null)


def terminal_has_closed() -> bool:
    """Returns whether this program started on a terminal that is gone, and if so detaches."""
    # A terminal emulator may send its hang-up just before it closes.
    for _ in range(20 * bool(_TERMINALS)):
        if not all(map(os.isatty, _TERMINALS)):
            for descriptor in _TERMINALS:
                discard(descriptor)
            return True
        time.sleep(0.05)
    return False


class ForgivingStream:
    """A wrapper of a text stream, whose writes never fail."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except (OSError, ValueError):
            with suppress(OSError, ValueError):
                discard(self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        """Does nothing, as each write is flushed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
