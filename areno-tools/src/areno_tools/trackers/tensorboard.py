"""The `tensorboard` tracker, which writes event files.

Events are written on the caller's thread. tensorboardX's `SummaryWriter` uses a background thread,
which dies when the disk is full, and every later call then blocks for ever.
"""

import time
from collections.abc import Mapping

from areno.plugin import TrackedRun, Tracker


class TensorBoard(Tracker):
    def open(self, run: TrackedRun) -> None:
        """Starts a new file. TensorBoard hides earlier files' events from `run.next_step` on."""
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        folder = (run.log_folder or run.folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        if run.next_step:
            self._write(run.next_step, session_log=SessionLog(status=SessionLog.START))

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
