"""Whether and where to save a checkpoint: never if diverged, and elsewhere if the disk fails."""

import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress

from areno.base.errors import ArenoError, Diverged
from areno.distributed.launcher import Launcher
from areno.run.storage.checkpoints import Progress
from areno.run.storage.folder import RunFolder, cause_of
from areno.run.storage.rescue import RescueCopy, new_copies
from areno.settings.run import RunConfig
from areno.trainer.driver import Driver


class Saver:
    """A save removes nothing. Only `tidy` does, and it is not called after an error."""

    def __init__(self, folder: RunFolder, driver: Driver, say: Callable[[str], None]) -> None:
        self._folder, self._driver, self._say = folder, driver, say
        self._copies: list[RescueCopy] = []  # the last one has the newest step
        self.on_saved: Callable[[Progress], None] = lambda _: None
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
        self.on_saved(progress)
        return None

    def tidy(self, step: int) -> None:
        """Removes the checkpoints that a save of `step` has made needless, if there was one."""
        if step == self.last_saved:
            try:
                self._folder.reclaim()
                self._folder.checkpoints.tidy(self._folder.metrics, self._folder.ranking)
            except OSError as error:
                self._say(f"Warning: old checkpoints were not tidied. {cause_of(error)}")
        elif not (self._copies and step in self._copies[-1].steps):
            return
        wanted = {step, self._folder.best_step()} - {self.last_saved}
        for copy in [*self._copies]:
            if wanted.intersection(copy.steps):
                copy.tidy(self._folder)
            else:
                copy.remove()
                self._copies.remove(copy)

    def close(self) -> None:
        for copy in self._copies:
            copy.release()

    def _newer_copy(self) -> RescueCopy | None:
        return next((c for c in self._copies[-1:] if c.steps[-1] > self.last_saved), None)

    def _after_divergence(self, step: int, fault: str) -> str:
        if copy := self._newer_copy():
            kept = f"An earlier step is in {copy.path}."
        elif self.last_saved:
            kept = (
                f"Step {self.last_saved} is kept: add --resume with a lower --lr to go on from it."
            )
        else:
            kept = "Start again with a lower --lr."
        return f"Training has diverged by step {step}, which was not saved: {fault}. {kept}"

    def _save_elsewhere(self, progress: Progress) -> str:
        for copy in self._places():
            with suppress(OSError):
                copy.save(self._folder, self._driver, progress)
                self._copies += [copy] * (copy not in self._copies)
                return f"It is saved in {copy.path} instead, which --resume --save-path takes."
        newer = self._newer_copy()
        earlier = newer.path if newer else self._folder.checkpoints.path(self.last_saved)
        return f"No other folder took it either.{f' {earlier} is whole.' * earlier.exists()}"

    def _places(self) -> Iterator[RescueCopy]:
        world_size = self._driver.config.world_size
        # Of several machines, only the run's own folder is known to be shared.
        if Launcher.local_ranks(world_size) == world_size:
            yield from self._copies[-1:]
            yield from new_copies(self._folder.absolute, self._driver.memory.checkpoint_bytes)


def check_room(config: RunConfig, folder: RunFolder, each_bytes: int, steps_left: float) -> None:
    count = _most_new_at_once(
        config, steps_left, stored=min(config.keep_checkpoints, len(folder.checkpoints.steps()))
    )
    if count * each_bytes > (free := shutil.disk_usage(folder.path).free):
        others = f", and the run will hold {count} of them at once" if count > 1 else ""
        fewer = ", keep fewer with --keep-checkpoints or --save-interval" if count > 1 else ""
        raise ArenoError(
            f"A checkpoint takes {each_bytes / 1e9:.1f} GB{others}, but {folder.path} has "
            f"{free / 1e9:.1f} GB free. Free some{fewer}, or choose another --save-path."
        )


def _most_new_at_once(config: RunConfig, steps: float, stored: int) -> int:
    """A run with no end that keeps every checkpoint can only be checked for the next one."""
    is_ranked = config.holds_rows_out
    evaluations = steps / config.eval_interval if is_ranked and config.eval_interval else 0
    saves = steps / config.save_interval
    if config.keep_checkpoints:  # beside those it keeps are the best, and the one being written
        saves = min(max(saves, evaluations), config.keep_checkpoints + is_ranked + 1 - stored)
    else:
        saves += evaluations  # each may be the best so far
    return max(1, math.ceil(saves)) if math.isfinite(saves) else 1
