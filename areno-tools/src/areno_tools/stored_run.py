"""The public reader of a run's folder, for reports, model cards and trackers."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from areno.internal import SettingsHeader, read_lines, read_settings, read_status
from areno.plugin import Ranking
from areno_tools.shared_settings import shared_settings


class StoredRun:
    """A snapshot of a run, which may still be going. Raises `ArenoError` for any other folder."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.metrics_file = self.folder / "metrics.jsonl"
        self.samples_file = self.folder / "samples.jsonl"
        self.status = read_status(self.folder)  # read first, so that an ended run's logs are whole
        self._stored = stored = read_settings(self.folder / "config.json")
        header = SettingsHeader.__annotations__
        self.settings = {key: value for key, value in stored.items() if key not in header}
        self.id: str | None = stored.get("id")
        self.given: list[str] = stored["given"]  # the settings that the user gave
        self.directory = Path(stored["directory"])  # what the settings' paths are relative to
        self.input_checksums: dict[str, int] = stored.get("inputs", {})  # by flag
        self.ranking = Ranking(*stored["ranked_by"]) if "ranked_by" in stored else None
        self.metrics = [line for line, _ in read_lines(self.metrics_file)]

    def shareable_settings(self) -> dict[str, Any]:
        """Returns the settings that are safe to publish, with paths cut down to their last name."""
        return shared_settings(self._stored)

    def series(self, key: str, finite: bool = False) -> dict[int, float]:
        """Returns a metric's values by step. With `finite`, NaN and infinities are left out."""
        lines = (line for line in self.metrics if isinstance(line.get(key), int | float))
        return {line["step"]: line[key] for line in lines if not finite or math.isfinite(line[key])}

    def samples(self) -> Iterator[dict[str, Any]]:
        """Yields the logged samples, reading the file as it goes."""
        return (line for line, _ in read_lines(self.samples_file))

    def best_step(self) -> int | None:
        """Returns the trained step with the best held-out result, if the run ranks its steps."""
        return self.ranking.best_step(self.metrics) if self.ranking else None

    def step_of(self, checkpoint: str) -> int | None:
        """Returns the step that one of the run's checkpoints, such as "best", was saved at."""
        path = self.folder / checkpoint / "resume/progress.json"
        return json.loads(path.read_bytes()).get("step") if path.is_file() else None
