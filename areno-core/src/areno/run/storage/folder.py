"""A run's folder: its lock, settings, status and logs."""

import errno
import itertools
import json
import os
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from areno.base.errors import ArenoError
from areno.base.files import DRAFT_PREFIX, open_log, remove_drafts, write_file
from areno.base.records import (
    FORMAT_VERSION,
    LOCK_FILE,
    METRICS_FILE,
    SAMPLES_FILE,
    SETTINGS_FILE,
    SOURCE_FOLDER,
    Line,
    SettingsHeader,
    read_lines,
    read_settings,
    refuse_inside_run,
)
from areno.base.secrets import HIDDEN
from areno.base.status import STATUS_FILE, State, Status
from areno.plugins.usercode import algorithm_label
from areno.run.storage.best_checkpoint import Ranking
from areno.run.storage.checkpoints import Checkpoints
from areno.run.storage.foreign import is_own, seal_of
from areno.run.storage.large_values import VALUES_FOLDER, stored_apart
from areno.settings.groups import flag
from areno.settings.run import RunConfig
from areno.settings.stored import choice_keys, stored_settings

BOARD_FOLDER = "tensorboard"
_WRITTEN_IN_PLACE = (
    METRICS_FILE,
    SAMPLES_FILE,
    VALUES_FOLDER,
    BOARD_FOLDER,
    SOURCE_FOLDER,
    "wandb",
)
_MOST_UNWRITTEN_BYTES = 256 << 20
# A resumed run cannot change these settings, because the saved state depends on them.
_FIXED = (
    *("algo", "seed", "shuffle", "adam_8bit", "system_prompt"),
    *("lora_rank", "lora_alpha", "lora_target_modules", "lora_modules_to_save"),
    *("lora_trainable_tokens", "add_tokens", "quantize", "model_impl", "unfreeze_mm_tower"),
)


class RunFolder:
    """A `RunFolder` is locked inside `with`. A run that trains nothing leaves no folder."""

    def __init__(self, config: RunConfig, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._unwritten: dict[str, bytearray] = defaultdict(bytearray)
        self.settle(config, Ranking())
        self._given = (
            config.save_path or _claim_new_path(algorithm_label(config.algo))
        ).expanduser()
        self.absolute = self._given.absolute()
        self._head: SettingsHeader | None = None  # set once the run has begun
        self.metrics: list[Line] = []
        self._earlier: dict[str, Any] = {}
        self._was_own, self._is_sealed = False, True

    @property
    def path(self) -> Path:
        """Returns the path as it was given, unless users' code has changed the working folder."""
        with suppress(OSError):
            if self._given.absolute() == self.absolute:
                return self._given
        return self.absolute

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path, self._config.keep_checkpoints)

    def __enter__(self) -> Self:
        refuse_inside_run(self.path)
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ArenoError(f"Cannot write inside {nearest}. Choose another --save-path.")
        self._existed = nearest == self.path and bool(self._config.save_path)
        if not (self.path / LOCK_FILE).exists():
            self._look()  # check first, so that no lock is left in someone else's folder
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._take_lock()
            self._look()
            remove_drafts(self.path)
            self.checkpoints.prove_writable()
        except Timeout as error:
            raise ArenoError(
                f"Another run is using {self.path}. Stop it, or choose another --save-path."
            ) from error
        except BaseException as error:
            self._lock.release()
            if isinstance(error, OSError):
                advice = "Choose another --save-path."
                raise ArenoError(
                    f"Cannot save in {self.path}. {cause_of(error)} {advice}"
                ) from error
            raise
        self.id = self._earlier.get("id") or uuid.uuid4().hex[:12]
        return self

    def __exit__(self, *_: object) -> None:
        trained = any(self.path.glob("step_*")) or any(line["step"] for line in self.metrics)
        is_owed = any(self.path.glob(f"{SOURCE_FOLDER}/*"))  # a resume must still train these
        with suppress(OSError):
            if not (trained or is_owed or self._earlier or self._is_foreign()):
                for name in (SETTINGS_FILE, METRICS_FILE, SAMPLES_FILE, STATUS_FILE, LOCK_FILE):
                    (self.path / name).unlink(missing_ok=True)
                for name in (BOARD_FOLDER, VALUES_FOLDER, SOURCE_FOLDER):
                    shutil.rmtree(self.path / name, ignore_errors=True)
                if not self._existed:
                    self.path.rmdir()
        self._lock.release()

    def settle(self, config: RunConfig, ranking: Ranking) -> None:
        """Sets the settings that are written down."""
        self._config, self.ranking = config, ranking
        self.settings = stored_settings(config)
        del self.settings["resume"], self.settings["dry_run"]

    def set_status(self, state: State, step: int, reason: str = "") -> None:
        self._status = Status(state=state, step=step, reason=reason, time=time.time())
        with suppress(OSError):  # the logs' own writes say why
            if self._head and not self._is_foreign():
                self._write_status(self.path)

    def reclaim(self) -> None:
        """Makes the folder again if it was deleted. Raises if something else is in its place."""
        if self._is_foreign():
            raise FileExistsError(f"Another run or folder is now in {self.path}")
        if self._head and not (self.path / SETTINGS_FILE).exists():
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.release()
            self._take_lock()
            self.copy_records(self.path)
            self._unwritten[METRICS_FILE].clear()  # those lines are in the new file
            self._notice(f"Warning: {self.path} was deleted, and has been made again.")

    def copy_records(self, folder: Path) -> None:
        """Writes the settings and the metrics so far to `folder`, which can then be resumed."""
        write_file(folder / METRICS_FILE, as_lines(self.metrics), overwrite=True)
        self._write_settings(folder, {**(self._head or {}), **self.settings})

    def restore_settings(self) -> None:
        """Puts back the settings that a resume found, since the new ones led to nothing."""
        with suppress(OSError):
            if self._earlier and not self._is_foreign():
                self._is_sealed = self._was_own
                self._write_settings(self.path, self._earlier)

    def changes(self) -> list[str]:
        """Lists the settings that differ from the resumed run's, and refuses any in `_FIXED`."""
        before = self._earlier
        changed = [key for key, now in self.settings.items() if before.get(key, now) != now]
        if Path(before["directory"], before["algo"]) == Path(self.settings["algo"]).absolute():
            changed = [key for key in changed if key != "algo"]  # one file, spelt in two ways
        for key in changed:
            if key in _FIXED:
                raise ArenoError(
                    f"{self.path} was started with {flag(key)} {before[key]}, which a resumed run "
                    "cannot change. Keep it, or start a new run from its checkpoint."
                )
        # These paths may be spelt differently. Their contents are checked by fingerprint.
        # What the run chose is in its opening lines.
        same = ("ckpt", "dataset_path", "save_path", *self._config.chosen)
        home = f"{before['directory']}/"
        bare = [
            {k: str(v).replace(home, "") for k, v in each.items()}
            for each in (before, self.settings)
        ]
        moved = (key for key in changed if key not in same and bare[0][key] != bare[1][key])
        shown = (key for key in moved if HIDDEN not in bare[1][key])
        return [f"{flag(key)} {before[key]} -> {self.settings[key]}" for key in shown]

    def begin(self, step: int, inputs: Mapping[str, int]) -> None:
        """Writes the settings, and cuts the logs back to the checkpoint of `step`."""
        self._head = SettingsHeader(
            format_version=FORMAT_VERSION,
            id=self.id,
            directory=str(Path.cwd()),
            given=sorted(self._config.model_fields_set & self.settings.keys()),
            choices=choice_keys(type(self._config)),
            ranked_by=self.ranking,
            inputs=inputs,
        )
        self._status = Status(state="running", step=step, time=time.time())
        self._write_settings(self.path, {**self._head, **self.settings})

        self._cut(METRICS_FILE, lambda line: bool(step) and line["step"] <= step)
        self.metrics = [line for line, _ in read_lines(self.path / METRICS_FILE)]
        # A step's evaluation comes after its checkpoint, and is done once its metrics are logged.
        last = (step, self.has_logged(step))
        self._cut(SAMPLES_FILE, lambda line: (line["step"], line["split"] == "eval") <= last)

    def best_step(self, with_start: bool = False) -> int | None:
        return self.ranking.best_step(self.metrics, with_start)

    def has_logged(self, step: int) -> bool:
        return bool(self.metrics) and self.metrics[-1]["step"] == step

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self.metrics.append({"step": step, **metrics})
        self._append(METRICS_FILE, self.metrics[-1:])

    def log_samples(self, step: int, split: str, samples: Iterable[Line]) -> None:
        if lines := [{"step": step, "split": split} | sample for sample in samples]:
            with suppress(OSError):  # `_append` says why
                self.reclaim()
                lines = stored_apart(lines, self.path)
            self._append(SAMPLES_FILE, lines)

    def _write_settings(self, folder: Path, settings: Mapping[str, Any]) -> None:
        write_file(folder / SETTINGS_FILE, json.dumps(settings, indent=2) + "\n", overwrite=True)
        self._write_status(folder)

    def _write_status(self, folder: Path) -> None:
        sealed = self._status.model_copy(
            update={"seal": seal_of(folder) if self._is_sealed else ""}
        )
        write_file(folder / STATUS_FILE, sealed.model_dump_json(indent=2) + "\n", overwrite=True)

    def _take_lock(self) -> None:
        self._lock = FileLock(self.absolute / LOCK_FILE, timeout=0.5)  # a report may be probing it
        try:
            self._lock.acquire()
        except (NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.ENOLCK, errno.ENOTSUP):
                raise
            self._notice(f"Warning: {self.path} cannot be locked. Start no second run in it.")

    def _is_foreign(self) -> bool:
        try:
            return read_settings(self.path / SETTINGS_FILE).get("id") != self.id
        except ArenoError:
            names = {path.name for path in self.path.glob("*")}
            return SETTINGS_FILE in names or (bool(names) and LOCK_FILE not in names)

    def _look(self) -> None:
        names = {path.name for path in self.path.glob("*")} - {LOCK_FILE}
        if all(name.startswith(DRAFT_PREFIX) for name in names):
            return
        if not self._config.resume:
            is_run = (self.path / LOCK_FILE).exists() or (self.path / METRICS_FILE).exists()
            raise ArenoError(
                f"{self.path} is not an empty folder, and a run overwrites nothing. Choose "
                f"another --save-path{', or continue that run with --resume' * is_run}."
            )
        self._earlier, self._was_own = read_settings(self.path / SETTINGS_FILE), is_own(self.path)
        for path in (self.path / name for name in _WRITTEN_IN_PLACE):
            if path.is_symlink():
                raise ArenoError(
                    f"{path} is a link, and a run writes nothing outside its folder. Replace the "
                    "link with a copy."
                )

    def _cut(self, name: str, keep: Callable[[Line], bool]) -> None:
        if (path := self.path / name).exists():
            kept = itertools.takewhile(lambda entry: keep(entry[0]), read_lines(path))
            with open_log(path) as file:
                file.truncate(sum(size for _, size in kept))

    def _append(self, name: str, lines: Iterable[Line]) -> None:
        """Appends `lines` to a log. If that fails, they wait in memory for the next try."""
        unwritten = self._unwritten[name]
        if len(unwritten) < _MOST_UNWRITTEN_BYTES:
            unwritten += as_lines(lines)
        try:
            self.reclaim()
            with open_log(self.path / name) as file:
                while unwritten:
                    del unwritten[: file.write(unwritten)]
        except OSError as error:
            self._notice(f"Warning: {name} is behind. {cause_of(error)}")


def cause_of(error: OSError) -> str:
    """Returns the system's own words for a failed write, with advice if the disk is full."""
    text = (error.strerror or str(error)).rstrip(".")
    is_full = any(os.strerror(number) in text for number in (errno.ENOSPC, errno.EDQUOT))
    return f"{text}.{' Free some disk space.' * is_full}"


def as_lines(lines: Iterable[Line]) -> bytes:
    text = "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
    return text.encode(errors="backslashreplace")  # half a character becomes JSON's escape for it


def _claim_new_path(algo: str) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{algo}"
    for name in itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2))):
        with suppress(FileExistsError):
            Path("runs", name).mkdir(parents=True)
            break
    return Path("runs", name)
