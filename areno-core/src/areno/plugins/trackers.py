"""Trackers send a run's metrics to other tools. Core offers its own through the trackers hook."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from areno.base.errors import import_extra
from areno.base.tensorboard import ScalarLog


@dataclass(frozen=True)
class TrackedRun:
    id: str  # the same after a resume
    folder: Path
    settings: Mapping[str, Any]
    next_step: int  # anything logged from this step on, before a resume, is void


class Tracker(ABC):
    """A tracker is built before the model loads, so `__init__` should import its library."""

    @abstractmethod
    def open(self, run: TrackedRun) -> None: ...

    @abstractmethod
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class TensorBoard(Tracker):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open(self, run: TrackedRun) -> None:
        self._writer = ScalarLog(self._folder, run.next_step)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._writer.log(step, metrics)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases(Tracker):
    def __init__(self) -> None:
        self._library = import_extra("wandb", "--tracker wandb")

    def open(self, run: TrackedRun) -> None:
        self._run = self._library.init(
            project=os.environ.get("WANDB_PROJECT", "areno"),
            name=os.environ.get("WANDB_NAME", run.folder.resolve().name),
            id=run.id,
            resume="allow",
            dir=run.folder,
            config=dict(run.settings),
            # By default it would also upload the command line, with any key in it.
            settings=self._library.Settings(x_disable_meta=True, console="off"),
        )
        # The step counter of wandb cannot go back, and a run's step does after a crash.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        self._run.finish()


class Trackio(Tracker):
    def __init__(self) -> None:
        self._library = import_extra("trackio", "--tracker trackio")

    def open(self, run: TrackedRun) -> None:
        self._library.init(
            project=os.environ.get("TRACKIO_PROJECT", "areno"),
            name=f"{run.folder.resolve().name}-{run.id[:4]}",
            resume="allow",
            config=dict(run.settings),
            embed=False,
        )

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._library.log(dict(metrics), step=step)

    def close(self) -> None:
        self._library.finish()
