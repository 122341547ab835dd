"""The `wandb` and `trackio` trackers. Each needs its own library, which is an optional extra."""

import os
from collections.abc import Mapping

from areno.plugin import TrackedRun, Tracker, import_extra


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
        # wandb's own step counter only rises, but a run that resumes after a crash repeats steps.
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
