"""The watchdog kills a run that does not answer a second stop signal.

Python runs a signal's handler only between bytecodes, so code that is stuck in a library would
ignore any number of signals. The interpreter still writes each one's number to a wake-up pipe at
once, and this file, run as a process of its own, reads that pipe. It imports nothing of ours.
"""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Launchers and shells may pass one signal on, so that it arrives twice.
SAME_SIGNAL_WITHIN_S = 0.25
_GRACE_S = 5
_ANSWER = 0  # no signal has this number


@contextmanager
def watched(folder: Path) -> Iterator[Callable[[], None]]:
    """Watches this process's main thread. The yielded function says that the run is stopping, and
    so answers the signals so far. The kill message names the last checkpoint in `folder`."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(folder.absolute())]
    with subprocess.Popen(
        command, stdin=reader, stdout=subprocess.DEVNULL, start_new_session=True
    ) as process:
        os.close(reader)

        def answer() -> None:
            with suppress(OSError):
                os.write(writer, bytes([_ANSWER]))

        earlier = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        try:
            yield answer
        finally:
            signal.set_wakeup_fd(earlier)
            os.close(writer)
            process.kill()


def _watch(parent: int, folder: Path) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    first = deadline = float("inf")
    while os.getppid() == parent:
        if time.monotonic() > deadline:
            steps = sorted(path.name for path in folder.glob("step_*"))
            kept = f"{folder / steps[-1]} is kept" if steps else "No checkpoint was saved"
            with suppress(OSError):
                print(f"\nKilled, as the run did not stop. {kept}.", file=sys.stderr, flush=True)
            os.kill(parent, signal.SIGKILL)
            return
        if not select.select([0], [], [], 0.2)[0]:
            continue
        if not (numbers := os.read(0, 64)):
            return
        for each in numbers:
            now = time.monotonic()
            if each == _ANSWER:
                deadline = float("inf")
            elif each in (signal.SIGINT, signal.SIGTERM):
                first = min(first, now)
                if now > first + SAME_SIGNAL_WITHIN_S:
                    deadline = min(deadline, now + _GRACE_S)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), Path(sys.argv[2]))
