"""The files that a run writes."""

import itertools
import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from areno.errors import ArenoError
from areno.run.config import RunConfig
from areno.run.sampling import Sample
from areno.trainer import Trainer

FORMAT_VERSION = 1


class RunFolder:
    """Checked when made, and created by `open`, so a run that cannot start leaves nothing."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self.path = (config.save_path or _new_path(config.algo)).expanduser()
        if self.path.exists() and (self.path.is_file() or any(self.path.iterdir())):
            raise ArenoError(
                f"{self.path} is not an empty folder, and a run overwrites nothing. "
                "Choose another --save-path."
            )
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ArenoError(f"Cannot write inside {nearest}. Choose another --save-path.")

    def open(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        settings = {"format_version": FORMAT_VERSION} | self._config.model_dump(mode="json")
        try:
            with (self.path / "config.json").open("x", encoding="utf-8") as file:
                print(json.dumps(settings, indent=2), file=file)
        except FileExistsError as error:
            raise ArenoError(
                f"Another run took {self.path}. Choose another --save-path."
            ) from error

    def discard(self) -> None:
        """For a run that trained nothing, so that the same command can be given again."""
        for name in ("config.json", "metrics.jsonl", "samples.jsonl"):
            (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._append("metrics.jsonl", [{"step": step, **metrics}])

    def log_samples(self, step: int, split: str, samples: Sequence[Sample]) -> None:
        if not samples:
            return
        lines = (
            {
                "step": step,
                "split": split,
                "group": sample.group,
                "prompt": sample.example.row["prompt"],
                "completion": sample.response.text,
                "reward": sample.reward if sample.scored else None,
                "finish_reason": sample.response.finish_reason,
            }
            for sample in samples
        )
        self._append("samples.jsonl", lines)

    def save(self, step: int, trainer: Trainer) -> None:
        """Saves the step's checkpoint, unless it is there, and points `final` at it."""
        checkpoint = self.path / f"step_{step:06d}"
        if not checkpoint.exists():
            trainer.save_checkpoint(checkpoint)
        link = self.path / ".final"
        link.unlink(missing_ok=True)
        link.symlink_to(checkpoint.name, target_is_directory=True)
        link.replace(self.path / "final")

    def _append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def _new_path(algo: str) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{algo}"
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())
