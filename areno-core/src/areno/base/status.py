"""A run's status file: whether the run is still going, or how it ended."""

import fcntl
import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from areno.base.records import LOCK_FILE

STATUS_FILE = "status.json"

# A run never writes "killed". A reader infers it from a running state and a free lock.
State = Literal[
    "running", "finished", "stopped early", "interrupted", "diverged", "failed", "killed"
]


class Status(BaseModel):
    state: State
    step: int = 0  # the last one done when this was written
    reason: str = ""  # of a divergence or a failure, in words that are safe to share
    time: float  # in seconds since 1970
    seal: str = ""  # see `run/storage/foreign.py`


def read_status(folder: Path) -> Status | None:
    """Returns None for a run that recorded none, as in format version 1."""
    try:
        status = Status.model_validate_json((folder / STATUS_FILE).read_bytes())
    except (OSError, ValueError):
        return None
    if status.state == "running" and _is_unlocked(folder):
        return status.model_copy(update={"state": "killed"})
    return status


def _is_unlocked(folder: Path) -> bool:
    try:
        with (folder / LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:  # it is held, or the file system cannot say
        return not os.path.lexists(folder / LOCK_FILE)
    return True
