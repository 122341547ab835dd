"""This module saves a run's progress: only if it is sound, and elsewhere if its folder fails."""

import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from areno.base.errors import ArenoError
from areno.distributed.launcher import ranks_on_this_machine
from areno.run.checkpoints import Checkpoints, Progress
from areno.run.folder import RunFolder, cause_of
from areno.trainer.driver import Driver


class Diverged(ArenoError):
    """The weights are of no use, so they are not saved."""


class Saver:
    def __init__(self, folder: RunFolder, driver: Driver, say: Callable[[str], None]) -> None:
        self._folder, self._driver, self._say = folder, driver, say
        self._rescue: Path | None = None  # a copy of the run, with a step that it lacks
        self.last_saved = 0  # the newest step in the run's own folder that this process knows of

    def save(self, progress: Progress) -> str | None:
        """Saves a step in the run's folder, or else returns why not and where it is instead.

        Raises `Diverged` if the weights have.
        """
        if progress.step != self.last_saved and (fault := self._driver.divergence()):
            raise Diverged(self._after_divergence(progress.step, fault))
        try:
            self._folder.reclaim()
            self._folder.checkpoints.save(self._driver, progress)
        except OSError as error:
            return f"{cause_of(error)} {self._save_elsewhere(progress)}"
        self.last_saved = progress.step
        if self._rescue:
            shutil.rmtree(self._rescue, ignore_errors=True)
            self._rescue = None
        return None

    def tidy(self) -> None:
        try:
            self._folder.reclaim()
            self._folder.checkpoints.tidy(self._folder.metrics)
        except OSError as error:
            self._say(f"Warning: old checkpoints were not tidied. {cause_of(error)}")

    def _after_divergence(self, step: int, fault: str) -> str:
        if self._rescue:
            kept = f"An earlier step is in {self._rescue}."
        elif self.last_saved:
            kept = (
                f"Step {self.last_saved} is kept: add --resume with a lower --lr to go on from it."
            )
        else:
            kept = "Start again with a lower --lr."
        return f"Training has diverged by step {step}, which was not saved: {fault}. {kept}"

    def _save_elsewhere(self, progress: Progress) -> str:
        for place in self._other_places():
            try:
                place.mkdir(exist_ok=place == self._rescue)
                checkpoints = Checkpoints(place, keep=1)
                checkpoints.save(self._driver, progress)
                self._folder.copy_records(place)
                checkpoints.tidy([])
            except FileExistsError:
                continue
            except OSError:
                if place != self._rescue:
                    shutil.rmtree(place, ignore_errors=True)
                continue
            if self._rescue not in (None, place):
                shutil.rmtree(str(self._rescue), ignore_errors=True)
            self._rescue = place
            return f"It is saved in {place} instead, which --resume --save-path takes."
        earlier = self._rescue or (
            self.last_saved and self._folder.checkpoints.path(self.last_saved)
        )
        whole = f" {earlier} is whole." if earlier and Path(str(earlier)).exists() else ""
        return f"No other folder took it either.{whole}"

    def _other_places(self) -> Iterator[Path]:
        world_size = self._driver.config.world_size
        if ranks_on_this_machine(world_size) < world_size:
            return  # only the run's own folder is known to be shared by the machines
        yield from filter(None, [self._rescue])
        run = self._folder.absolute
        name = f"{run.name}-rescued-{uuid.uuid4().hex[:6]}"
        for written in (run.parent, ".", "~", tempfile.gettempdir()):
            with suppress(OSError, RuntimeError):
                parent = Path(written).expanduser().absolute()
                has_room = shutil.disk_usage(parent).free > self._driver.memory.checkpoint_bytes
                if has_room and not parent.is_relative_to(run):
                    yield parent / name
