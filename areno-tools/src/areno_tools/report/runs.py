"""The runs of a report, each with a short name and an account of how it ended."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from areno_tools.stored_run import StoredRun


class NamedRun(StoredRun):
    def __init__(self, folder: Path, name: str) -> None:
        super().__init__(folder)
        self.name = name

    def finite(self, key: str) -> dict[int, float]:
        return self.series(key, finite=True)

    def ending(self) -> dict[str, Any]:
        """Returns the run's state, last step and time. The state is None if it recorded none."""
        step = self.metrics[-1]["step"] if self.metrics else 0
        if not (status := self.status):
            return {"state": None, "step": step, "reason": "", "time": None}
        time = status.time
        if status.state in ("running", "killed") and self.metrics_file.exists():
            time = max(time, self.metrics_file.stat().st_mtime)
        step = max(step, status.step)
        return {"state": status.state, "step": step, "reason": status.reason, "time": time}


def read_runs(folders: Sequence[Path]) -> list[NamedRun]:
    """Names each run by the shortest ending of its path that no other run shares."""
    unique, runs = {folder.resolve(): folder for folder in folders}, []
    for path, folder in unique.items():
        depth = 1
        while sum(other.parts[-depth:] == path.parts[-depth:] for other in unique) > 1:
            depth += 1
        runs.append(NamedRun(folder, "/".join(path.parts[1:][-depth:])))
    return runs
