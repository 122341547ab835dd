"""The interface of an experiment tracker, which receives a run's metrics as they are logged."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class TrackedRun:
    id: str  # the same after a resume
    folder: Path
    settings: Mapping[str, Any]
    next_step: int  # a resumed run logs the steps from this one on again
    log_folder: Path | None = None  # for event files: --metrics-log-dir, or its default
    notice: Callable[[str], None] = print  # shows the user a line, and skips a repeated one


class Tracker(ABC):
    """A tracker is built before the model loads, so `__init__` should import its library."""

    @abstractmethod
    def open(self, run: TrackedRun) -> None: ...

    @abstractmethod
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
