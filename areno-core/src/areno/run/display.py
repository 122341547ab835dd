"""A run's progress: a live bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column

from areno.base.streams import ForgivingStream
from areno.base.text import printable
from areno.rollout.samples import Sample, evaluated_rewards, reward_parts

_FAILURES = ("reward_failures", "agent_errors", "agent_crashes", "agent_timeouts")
_PROGRESS_INTERVAL_S = 30
_NOTABLE_CUT_OFF = 0.1
_SHOWN_SAMPLES = 3
_SHOWN_CHARACTERS = 160


@dataclass(frozen=True)
class Evaluation:
    rows: int
    samples: Sequence[Sample]
    measures: Mapping[str, float]  # the algorithm's own metrics, shown beside any reward
    metrics: Mapping[str, float]


class Display:
    def __init__(self, stderr: bool = False) -> None:
        # Markup is off, because prompts and answers may hold any brackets.
        stream = sys.stderr if stderr else sys.stdout
        file: Any = stream and ForgivingStream(stream)
        self._console = Console(
            file=file, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False, table_column=Column(overflow="fold")),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None, status="")
        self._step_seconds: list[float] = []
        self._next_progress_line = 0.0
        self._noticed: set[str] = set()

    def __enter__(self) -> Self:
        self._start = time.perf_counter()
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    @property
    def elapsed(self) -> str:
        return _clock(time.perf_counter() - self._start)

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def notice(self, text: str) -> None:
        """Prints `text`, unless the same notice was printed before."""
        if text not in self._noticed:
            self._noticed.add(text)
            self.say(text)

    def doing(self, activity: str, total: int | None = None, done: int | None = None) -> None:
        self._bar.update(self._task, description=activity, total=total or None, completed=done)

    def advance(self, count: int) -> None:
        self._bar.advance(self._task, count)
        if not self._console.is_terminal and time.monotonic() > self._next_progress_line:
            self._next_progress_line = time.monotonic() + _PROGRESS_INTERVAL_S
            (task,) = self._bar.tasks
            self.say(f"{task.description} {task.completed}/{task.total}")

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        self._step_seconds.append(metrics["time/step_s"])
        parts = []
        if "rollout/rewards_mean" in metrics:
            parts.append(f"reward {metrics['rollout/rewards_mean']:.3f}")
            if own := reward_parts(metrics, "rollout/"):
                parts.append(f"({', '.join(f'{name} {mean:.3f}' for name, mean in own.items())})")
        elif "train/loss" in metrics:
            parts.append(f"loss {metrics['train/loss']:.3f}")
        if (cut_off := metrics.get("rollout/truncated_frac", 0)) >= _NOTABLE_CUT_OFF:
            parts.append(f"{cut_off:.0%} cut off")
        if failures := sum(metrics.get(f"rollout/{name}", 0) for name in _FAILURES):
            parts.append(f"{failures} unscored")
        if passed_over := metrics.get("rollout/passed_over"):
            parts.append(f"{passed_over} passed over")
        if tokens := metrics.get("rollout/generated_tokens", metrics.get("train/sequence_tokens")):
            parts.append(f"{tokens / metrics['time/step_s']:.0f} tokens/s")
        if total:  # an online run may have no end
            parts.append(f"{_clock(fmean(self._step_seconds) * (total - step))} left")
        status = "  ".join(parts)
        self._bar.update(self._task, completed=step, total=total or None, status=status)
        if not self._console.is_terminal:
            self.say(f"step {step}{f'/{total}' if total else ''}  {status}")

    def evaluation(self, step: int, result: Evaluation, show_answers: bool) -> None:
        when = f"after step {step}" if step else "before training"
        for name, text in _figures(result, result.samples).items():
            self.say(f"Held-out {name} {when}: {text} on {result.rows} rows")
        if parts := reward_parts(result.metrics, "eval/"):
            self.say(f"  {', '.join(f'{name} {mean:.3f}' for name, mean in parts.items())}")
        for sample in result.samples[:_SHOWN_SAMPLES] if show_answers else ():
            prompt = sample.prompt
            question = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
            reward = f"  (reward {sample.reward:g})" if sample.scored else ""
            self.say(f"  Q: {_one_line(question)}")
            self.say(f"  A: {_one_line(sample.response.text)}{reward}")

    def change(self, before: Evaluation, after: Evaluation) -> None:
        both = [*before.samples, *after.samples]
        first, last = _figures(before, both), _figures(after, both)
        for name in first | last:
            self.say(
                f"Held-out {name}: {first.get(name, 'unscored')} -> {last.get(name, 'unscored')}"
            )


def _figures(result: Evaluation, among: Sequence[Sample]) -> dict[str, str]:
    figures = {name.replace("_", " "): f"{value:.3f}" for name, value in result.measures.items()}
    has_rewards = not figures or any(sample.scored for sample in among)
    return figures | ({_measure(among): _score(result.samples, among)} if has_rewards else {})


def _measure(samples: Sequence[Sample]) -> str:
    return "accuracy" if all(s.reward in (0, 1) for s in samples if s.scored) else "reward"


def _score(samples: Sequence[Sample], among: Sequence[Sample]) -> str:
    if not (rewards := evaluated_rewards(samples)):
        return "unscored"
    mean = fmean(rewards)
    text = f"{mean:.1%}" if _measure(among) == "accuracy" else f"{mean:.3f}"
    failed = sum(not sample.scored for sample in samples)
    return text + f" ({failed} unscored, counted as the worst)" * bool(failed)


def _one_line(text: str) -> str:
    line = "".join(filter(str.isprintable, " ".join(text.split())))
    return line[:_SHOWN_CHARACTERS] + ("..." if len(line) > _SHOWN_CHARACTERS else "")


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
