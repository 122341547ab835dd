"""A stored run, as the report reads it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from areno.base.records import METRICS_FILE, SETTINGS_FILE, Line, read_lines, read_settings
from areno.base.status import Status, read_status


@dataclass(frozen=True, eq=False)
class StoredRun:
    folder: Path
    name: str
    settings: dict[str, Any]
    status: Status | None
    metrics: list[Line]

    def series(self, key: str) -> dict[int, float]:
        """Returns a metric's value at each step that has one, finite or not."""
        lines = (line for line in self.metrics if isinstance(line.get(key), int | float))
        return {line["step"]: line[key] for line in lines}

    def finite(self, key: str) -> dict[int, float]:
        return {step: value for step, value in self.series(key).items() if math.isfinite(value)}

    def ending(self) -> dict[str, Any]:
        """Returns how the run stands. Its state is None if it recorded none."""
        step = self.metrics[-1]["step"] if self.metrics else 0
        if not (status := self.status):
            return {"state": None, "step": step, "reason": "", "time": None}
        time, log = status.time, self.folder / METRICS_FILE
        if status.state in ("running", "killed") and log.exists():
            time = max(time, log.stat().st_mtime)
        step = max(step, status.step)
        return {"state": status.state, "step": step, "reason": status.reason, "time": time}


def read_runs(folders: Sequence[Path]) -> list[StoredRun]:
    """Names each run by as few of its path's last parts as tell it from the others."""
    unique, runs = {folder.resolve(): folder for folder in folders}, []
    for path, folder in unique.items():
        depth = 1
        while sum(other.parts[-depth:] == path.parts[-depth:] for other in unique) > 1:
            depth += 1
        name = "/".join(path.parts[1:][-depth:])
        # The status is read first, so the logs of a run that has ended are whole.
        status, settings = read_status(folder), read_settings(folder / SETTINGS_FILE)
        metrics = [line for line, _ in read_lines(folder / METRICS_FILE)]
        runs.append(StoredRun(folder, name, settings, status, metrics))
    return runs
