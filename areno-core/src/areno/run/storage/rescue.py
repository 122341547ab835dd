"""A copy of a run in another place, for checkpoints that its own folder could not take."""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from areno.base.records import LOCK_FILE
from areno.run.storage.checkpoints import Checkpoints, Progress
from areno.run.storage.folder import RunFolder
from areno.trainer.driver import Driver


class RescueCopy:
    """A `RescueCopy` is a run's folder in its own right. It is locked while the run that made it
    may still write or remove it, so that nobody resumes it meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, Checkpoints(path, keep=1)
        self.steps: list[int] = []  # those that this process has saved in it
        self._lock = FileLock(path / LOCK_FILE, blocking=False)

    def save(self, run: RunFolder, driver: Driver, progress: Progress) -> None:
        is_new = not self.steps
        self.path.mkdir(exist_ok=not is_new)
        try:
            with suppress(NotImplementedError, OSError):  # some file systems have no locks
                self._lock.acquire()
            if not self._is_ours():
                raise FileExistsError(self.path)
            self.checkpoints.save(driver, progress)
            self.steps.append(progress.step)
            run.copy_records(self.path)
        except OSError:
            if is_new:
                self.remove()
            raise

    def tidy(self, run: RunFolder) -> None:
        with suppress(OSError):
            if self._is_ours():
                run.copy_records(self.path)
                self.checkpoints.tidy(run.metrics, run.ranking)

    def remove(self) -> None:
        with suppress(OSError):
            if self._is_ours():
                shutil.rmtree(self.path)
        self.release()

    def release(self) -> None:
        self._lock.release(force=True)

    def _is_ours(self) -> bool:
        return {*self.checkpoints.steps()} <= {*self.steps}


def new_copies(run: Path, needed_bytes: int) -> Iterator[RescueCopy]:
    """Yields a copy, not yet made, in each place that has room, the nearest to `run` first."""
    name = f"{run.name}-rescued-{uuid.uuid4().hex[:6]}"
    for written in (run.parent, ".", "~", tempfile.gettempdir()):
        with suppress(OSError, RuntimeError):
            parent = Path(written).expanduser().absolute()
            if shutil.disk_usage(parent).free > needed_bytes and not parent.is_relative_to(run):
                yield RescueCopy(parent / name)
