"""A run's logger: it sends metrics to the trackers, and prints warnings and the final lines."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from areno.base.secrets import quoted_error
from areno.data.dataset import Dataset
from areno.plugins.registry import hints, installed
from areno.plugins.trackers import TrackedRun, Tracker
from areno.rollout.samples import MAX_FIELDS
from areno.run.display import Display
from areno.run.notices import counted, skipped_rows
from areno.run.step import Step
from areno.run.storage.folder import BOARD_FOLDER, RunFolder
from areno.settings.run import RunConfig

_IDLE_STEPS_TO_WARN = 5


class RunLogger:
    def __init__(self, config: RunConfig, folder: RunFolder, display: Display) -> None:
        self._folder, self._display = folder, display
        self._log_folder = config.metrics_log_dir
        self._trackers: dict[str, Tracker] = {}
        self._idle_steps = 0
        self._fields: set[str] = set()
        self._waiting = self._new_trackers(config)

    def open(self, steps_done: int, inputs: Mapping[str, int]) -> None:
        folder = self._folder
        folder.begin(steps_done, inputs)
        for line in folder.metrics:
            self._with_known_fields(line)
        next_step = folder.metrics[-1]["step"] + 1 if folder.metrics else 0
        log_folder, notice = self._log_folder or folder.path / BOARD_FOLDER, self._display.notice
        run = TrackedRun(folder.id, folder.path, folder.settings, next_step, log_folder, notice)
        for name, tracker in self._waiting.items():
            self._trackers[name] = tracker
            with self._forgiving(name):
                tracker.open(run)

    def close(self) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._forgiving(name):
                tracker.close()

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        metrics = self._with_known_fields(metrics)
        self._folder.log_metrics(step, metrics)
        for name, tracker in list(self._trackers.items()):
            with self._forgiving(name):
                tracker.log(step, metrics)

    def show_step(self, step: Step, total: int, metrics: Mapping[str, float]) -> None:
        self._display.step(step.number, total, metrics)
        rewards = {(sample.group, sample.reward) for sample in step.samples if sample.scored}
        groups = {group for group, _ in rewards}
        all_alike = len(rewards) == len(groups) < sum(sample.scored for sample in step.samples)
        computed = any(count for key, count in metrics.items() if key.endswith("computed_tokens"))
        idle = self._idle_steps = self._idle_steps + 1 if all_alike or not computed else 0
        if idle == _IDLE_STEPS_TO_WARN or _IDLE_STEPS_TO_WARN > idle == step.number == total:
            cut_off = metrics.get("rollout/truncated_frac", 0) > 0.5
            self._display.say(
                f"Warning: {f'{idle} steps in a row' if idle > 1 else 'the step'} had nothing to "
                "learn from: no group's rewards differed. "
                "Check the reward against samples.jsonl"
                + (
                    ", and raise --max-new-tokens, which cuts most responses off."
                    if cut_off
                    else "."
                )
            )

    def sum_up(self, step: int, stopped: bool) -> None:
        path, say = self._folder.path, self._display.say
        if count := sum(line.get("rollout/passed_over", 0) for line in self._folder.metrics):
            say(f"Passed over {counted(count, 'prompt')} whose rewards had been all alike.")
        say(f"Saved step {step} as {path / 'final'} after {self._display.elapsed}")
        if (best := self._folder.best_step()) and best != step and (path / "best").exists():
            say(f"Step {best} did best on the held-out rows, so {path} stands for {path / 'best'}")
        if best and self._folder.best_step(with_start=True) == 0:
            say(
                "Warning: on the held-out rows, every checkpoint is worse than the model that the "
                "run started from, `best` included."
            )
        if stopped:
            say(f"Add --resume --save-path {path} to go on.")

    def count_skipped(self, datasets: Sequence[Dataset]) -> None:
        for dataset in datasets:
            limit = f"{dataset.encoder.limit} tokens ({dataset.encoder.limit_flag})"
            if count := len(dataset.too_long):
                self._display.say(
                    f"Skipped {count} rows of {dataset.name}: they are longer than {limit}."
                )
            for line in skipped_rows(dataset, "Skipped"):
                self._display.say(line)

    def _new_trackers(self, config: RunConfig) -> dict[str, Tracker]:
        """Builds the default trackers that are installed, and those that the settings ask for."""
        asked = [*config.tracker, "tensorboard"] if config.metrics_log_dir else config.tracker
        present = installed().names("trackers")
        defaults = [name for name in hints()["default_trackers"] if name in present]
        trackers = {}
        for name in dict.fromkeys((*defaults, *asked)):
            with nullcontext() if name in asked else self._forgiving(name):
                trackers[name] = installed().load("trackers", name)()
        return trackers

    def _with_known_fields(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Keeps the run's first `MAX_FIELDS` reward fields, as a reward may invent new names."""
        kept = {}
        for key, value in metrics.items():
            field = key.partition("/reward_details/")[2]
            if field and len(self._fields) < MAX_FIELDS:
                self._fields.add(field)
            if not field or field in self._fields:
                kept[key] = value
        if len(self._fields) == MAX_FIELDS:
            self._display.notice(
                f"Only {MAX_FIELDS} of the rewards' fields are averaged. samples.jsonl has all."
            )
        return kept

    @contextmanager
    def _forgiving(self, name: str) -> Iterator[None]:
        """Turns an error into a warning, because a tracker must not end the run."""
        try:
            yield
        except Exception as error:
            self._trackers.pop(name, None)
            cause = quoted_error(str(error))
            self._display.say(f"Warning: {name} failed, and the run goes on without it: {cause}")
