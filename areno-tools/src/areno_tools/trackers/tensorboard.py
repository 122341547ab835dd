"""This module writes numbers for TensorBoard.

It writes on the caller's thread. The library's `SummaryWriter` has a thread of its own, which dies
when the disk is full, and every later call then waits for it for ever.
"""

import time
from collections.abc import Mapping
from pathlib import Path


class ScalarLog:
    def __init__(self, folder: Path, first_step: int = 0) -> None:
        """Opens a new file. TensorBoard drops what earlier files have from `first_step` on."""
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        (folder := folder.expanduser()).mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        if first_step:
            self._write(first_step, session_log=SessionLog(status=SessionLog.START))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        from tensorboardX.summary import scalar

        for name, value in metrics.items():
            self._write(step, summary=scalar(name, value))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write(self, step: int, **content: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
