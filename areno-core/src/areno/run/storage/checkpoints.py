"""A run's checkpoints, written atomically and verified before a resume."""

import json
import re
import shutil
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from areno.base.errors import ArenoError
from areno.base.files import remove, scratch_in, staged, write_file
from areno.base.records import PROGRESS_FILE, Line, checkpoint_of, refuse_newer
from areno.base.signals import uninterrupted
from areno.checkpoint.source import STAMP_FILE
from areno.run.storage.best_checkpoint import Ranking
from areno.trainer.driver import Driver
from areno.trainer.worker import STATE_FOLDER

_COPY_FILE = ".copy_of"  # names the step, in a folder that stands in for a link
_RESULT_FILE = ".result"  # in a checkpoint that an ended run stood for


class Progress(BaseModel):
    """`Progress` records where a run stands between two steps."""

    step: int = 0
    position: tuple[int, int] = (0, 0)  # the epoch, and the rows taken from it
    traded: list[int] = []  # the rows that come next, where slow ones have traded places
    rollouts: int = 0  # seeds drawn for sampling
    algorithm: dict[str, Any] = {}
    feed: dict[str, Any] = {}  # the sample source's state
    metrics: dict[str, Any] = {}  # the step's metrics, in case they never reach the log
    inputs: dict[str, int] = {}  # fingerprints of the model and the dataset
    weights_checksum: int | None = None  # of the first model, where the run recorded one
    checksums: dict[str, int] = {}  # of the checkpoint's tensor files


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep

    def path(self, step: int) -> Path:
        return self._folder / f"step_{step:06d}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d{6,})", path.name) for path in self._folder.iterdir())
        return sorted(int(name[1]) for name in names if name)

    @uninterrupted()
    def save(self, driver: Driver, progress: Progress) -> None:
        if not self.path(progress.step).exists():
            self._write(driver, progress)
        self._link("final", progress.step)

    def discard(self, step: int, final: int) -> None:
        """Removes any checkpoint of `step`, after pointing `final` at another step."""
        if self.path(step).exists():
            self._link("final", final)
            remove(self.path(step))

    def keep_result(self) -> None:
        """Keeps what the run now stands for even if it is extended, as others may start from it."""
        with suppress(OSError):
            step = json.loads((checkpoint_of(self._folder) / PROGRESS_FILE).read_bytes())["step"]
            if not self.path(step).is_symlink():
                write_file(self.path(step) / _RESULT_FILE, b"", overwrite=True)

    def prove_writable(self) -> None:
        """Does what a save does to the file system, so that one that refuses is found at once."""
        with scratch_in(self._folder) as scratch, staged(scratch / "checkpoint") as stage:
            stage.mkdir()
            (stage / "file").write_bytes(b"probe")

    def _write(self, driver: Driver, progress: Progress) -> None:
        with staged(self.path(progress.step)) as stage:
            driver.save(stage)
            driver.save_state(stage)
            files = [*stage.glob("*.safetensors"), *(stage / STATE_FOLDER).iterdir()]
            checksums = {str(file.relative_to(stage)): _crc(file) for file in files}
            saved = progress.model_copy(update={"checksums": checksums})
            (stage / PROGRESS_FILE).write_text(json.dumps(saved.model_dump(), indent=2))

    def newest(self, warn: Callable[[str], None]) -> Progress | None:
        """Returns the last intact checkpoint's progress, and sets later, damaged ones aside."""
        damaged: dict[int, str] = {}
        for step in reversed(self.steps()):
            try:
                progress = self._verified(self.path(step))
            except ArenoError:
                raise
            except (OSError, ValueError) as error:
                damaged[step] = f"{self.path(step)} is damaged ({str(error).splitlines()[0]})"
                continue
            for broken, fault in damaged.items():
                aside = f"damaged_{self.path(broken).name}_{time.time_ns()}"
                self.path(broken).rename(self._folder / aside)
                warn(f"{fault}. It is now {aside}, and the run goes on from step {step}.")
            if damaged or not (self._folder / "final").is_dir():
                self._link("final", step)
            return progress
        if damaged:
            raise ArenoError(
                f"{damaged[max(damaged)]}, and no earlier checkpoint is whole. Restore it, or "
                "start again in another --save-path."
            )
        if any(path.name in ("final", "best") for path in self._folder.iterdir()):
            raise ArenoError(
                f"{self._folder} has no step_* folder left to resume from, and is left as it is. "
                f"To go on from its model, give it as --ckpt, with another --save-path."
            )
        return None

    @uninterrupted()
    def tidy(self, metrics: Sequence[Line], ranking: Ranking) -> None:
        """Points `best` at the best evaluated checkpoint, and removes those not to be kept."""
        steps = self.steps()
        if best := ranking.best_step([line for line in metrics if line["step"] in steps]):
            self._link("best", best)
        for step in steps[: -self._keep] if self._keep else ():
            is_result = (self.path(step) / _RESULT_FILE).exists()
            if not is_result and step not in (best, ranking.best_step(metrics, with_start=True)):
                remove(self.path(step))

    def _verified(self, folder: Path) -> Progress:
        refuse_newer(json.loads((folder / STAMP_FILE).read_bytes())["format_version"], folder)
        if not (folder / STATE_FOLDER).exists():
            raise ArenoError(
                f"{folder} has no {STATE_FOLDER}/. Start a new run from it with --ckpt."
            )
        for path in folder.glob("*.json"):
            json.loads(path.read_bytes())
        progress = Progress(**json.loads((folder / PROGRESS_FILE).read_bytes()))
        for name, checksum in progress.checksums.items():
            if _crc(folder / name) != checksum:
                raise ValueError(f"{name} is not as it was saved")
        return progress

    def _link(self, name: str, step: int) -> None:
        """Points `name` at a step. Where there are no links, it is a copy of the step's model."""
        link, target = self._folder / name, self.path(step)
        if link.is_symlink():
            if link.readlink() == Path(target.name):
                return
        elif (link / _COPY_FILE).exists():
            if (link / _COPY_FILE).read_text() == _identity(target):
                return
        elif link.exists():  # the run was copied, links followed
            link.rename(self._folder / f"{name}_copy_{time.time_ns()}")
        with staged(link, overwrite=True) as draft:
            try:
                draft.symlink_to(target.name, target_is_directory=True)
            except OSError:
                _copy_model(target, draft)
            if not (link.is_symlink() and draft.is_symlink()):
                with suppress(FileNotFoundError):  # only one link replaces another in a single move
                    remove(link)


def _identity(checkpoint: Path) -> str:
    """Tells a checkpoint from another of the same step, as a resume after damage makes."""
    return f"{checkpoint.name} {_crc(checkpoint / PROGRESS_FILE)}"


def _copy_model(checkpoint: Path, copy: Path) -> None:
    copy.mkdir()
    for path in sorted(checkpoint.rglob("*")):
        if (inner := path.relative_to(checkpoint)).parts[0] != STATE_FOLDER:
            (copy / inner).mkdir() if path.is_dir() else shutil.copyfile(path, copy / inner)
    (copy / _COPY_FILE).write_text(_identity(checkpoint))


def _crc(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
