"""The file formats of a run's settings and logs, and their readers."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from areno.base.errors import ArenoError

FORMAT_VERSION = 2
SETTINGS_FILE = "config.json"
METRICS_FILE = "metrics.jsonl"
SAMPLES_FILE = "samples.jsonl"
LOCK_FILE = ".lock"
SOURCE_FOLDER = "episodes"
PROGRESS_FILE = "resume/progress.json"  # in a checkpoint
_CHECKPOINT_NAME = re.compile(r"final|best|step_\d{6,}")

Line = dict[str, Any]


class SettingsHeader(TypedDict):
    """The settings file holds these keys in addition to the settings."""

    format_version: int
    id: str  # identifies the run to trackers
    directory: str  # the folder that paths are relative to
    given: list[str]  # the keys that were not left to their defaults
    choices: list[str]  # the keys whose text is one of a few fixed words, and may be shared
    ranked_by: tuple[str, bool]  # the metric that `best` follows, and if greater is better
    inputs: Mapping[str, int]  # checksums of the model, the template and the rows


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
        version = settings["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ArenoError(
            f"{path.parent} is not a run's folder: it has no readable settings."
        ) from error
    refuse_newer(version, path.parent)
    return dict(settings)


def checkpoint_of(folder: Path) -> Path:
    """Returns a run's best checkpoint, or else its last. Any other folder stands for itself."""
    if (folder / "model.safetensors").exists():
        return folder
    return next((folder / name for name in ("best", "final") if (folder / name).is_dir()), folder)


def named_checkpoint(checkpoint: str | Path) -> str:
    """Returns its name, with its step if it is a run's."""
    with suppress(OSError, ValueError, KeyError):
        progress = json.loads(Path(checkpoint, PROGRESS_FILE).read_bytes())
        return f"{checkpoint} (step {progress['step']})"
    return str(checkpoint)


def refuse_inside_run(path: Path) -> None:
    """Raises if `path` is a run's checkpoint or lies in one. Only the run itself writes there."""
    for place in (
        own for each in (path.absolute(), path.resolve()) for own in (each, *each.parents)
    ):
        is_run = (place.parent / METRICS_FILE).exists() or (place.parent / LOCK_FILE).exists()
        is_checkpoint = is_run and _CHECKPOINT_NAME.fullmatch(place.name)
        if is_checkpoint or (place / PROGRESS_FILE).exists():
            raise ArenoError(f"{path} belongs to the run {place.parent}. Choose another folder.")


def refuse_newer(version: int, what: object) -> None:
    if version > FORMAT_VERSION:
        raise ArenoError(f"{what} was saved by a newer AReno. Upgrade areno-core to open it.")


def given_settings(path: Path) -> tuple[dict[str, Any], Path]:
    """Returns the settings that a run was given, and the folder that their paths start from."""
    settings = read_settings(path)
    return {key: settings[key] for key in settings["given"]}, Path(settings["directory"])


def read_lines(path: Path) -> Iterator[tuple[Line, int]]:
    """Yields each line of a log with its size in bytes, up to one that a crash left unfinished."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for raw in file:
            try:
                line = json.loads(raw)
            except ValueError:
                return
            if not (raw.endswith(b"\n") and isinstance(line, dict) and "step" in line):
                return
            yield line, len(raw)
