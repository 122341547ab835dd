"""The `Step` through which an algorithm samples, scores and trains."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from areno.batch.sequences import TopTokens, TrainSequence
from areno.data.dataset import Dataset
from areno.data.examples import Example
from areno.learner.learner import LossFn
from areno.learner.metrics import combine
from areno.rewards.calling import Failure
from areno.rollout.pipeline import StepRollouts
from areno.rollout.samples import Sample, sample_metrics
from areno.settings.run import ACCUMULATION_ROWS, RunConfig
from areno.trainer.driver import Driver
from areno.trainer.trainer import Trainer

_Pass = Callable[[list[TrainSequence]], dict[str, float]]


@dataclass
class Step:
    """A run hands one `Step` to its algorithm for each batch of examples."""

    examples: list[Example]
    number: int  # from 1; 0 outside training
    trainer: Trainer
    _driver: Driver
    _config: RunConfig
    _rollouts: StepRollouts
    _dataset: Dataset
    _loss_override: LossFn | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    _updates: dict[str, list[dict[str, float]]] = field(default_factory=dict)  # metrics, by role

    def more_examples(self) -> list[Example]:
        """Takes the next batch away from later steps. The batch is empty once the data ends."""
        return self._rollouts.more_examples()

    def examples_at(self, indices: Iterable[int] | None = None) -> Iterator[Example]:
        """Yields the training examples that have these as their `index`, or else all of them."""
        return self._dataset.examples_at(self._dataset.indices if indices is None else indices)

    def sample(
        self, examples: Sequence[Example] | None = None, *, greedy_in_eval: bool = True
    ) -> list[Sample]:
        """Returns `n_samples` scored answers to each example, and leaves out any with no score.

        Evaluation takes one answer to each example, either greedy or sampled with a fixed seed.
        """
        collector, first_group = self._rollouts.collector, 0
        if not (examples := self.examples if examples is None else examples):
            return []
        if self.samples:
            first_group = self.samples[-1].group + 1
        with self._timed("rollout"):
            fresh = self._rollouts.sample(examples, first_group, greedy_in_eval)
        collector.rewards.check_mostly_scored()
        self.samples += fresh
        is_rewarded = bool(collector.rewards.sources(held_out=not self.number))
        self.metrics |= sample_metrics(
            self.samples, "rollout" if self.number else "eval", is_rewarded
        )
        if self.number and collector.plan.max_staleness:
            now = self.trainer.weight_version
            ages = [now - draw.weight_version for s in self.samples for draw in s.response.draws]
            self.metrics["rollout/stale_updates_max"] = max(ages, default=0)
        return [sample for sample in fresh if not sample.is_left_out]

    def score(self, role: str, rows: Sequence[TrainSequence]) -> list[list[float]]:
        """Returns the role's log-prob or value for each token of a row: 0 where it trains none."""
        with self._timed("score"):
            return self._driver.score(role, rows)

    def score_top(
        self, role: str, rows: Sequence[TrainSequence], count: int
    ) -> list[list[TopTokens]]:
        """Returns the role's `count` likeliest ids and their log-probs, for each trained token."""
        with self._timed("score"):
            return self._driver.score_top(role, rows, count)

    def train(self, rows: Sequence[TrainSequence], loss: LossFn, passes: int = 1) -> None:
        loss = self._loss_override or loss
        rows = [row for row in rows if not row.loss_mask or any(row.loss_mask)]  # drop forced rows
        self._fit("train", rows, passes, lambda rows: self._train_actor(rows, loss))

    def train_role(
        self, role: str, rows: Sequence[TrainSequence], loss: LossFn, passes: int = 1
    ) -> None:
        """Trains a role that is `trainable`. Its metrics go under the role's name."""
        self._fit(role, rows, passes, lambda rows: self._driver.train(role, rows, loss, *self._cut))

    def train_critic(
        self, rows: Sequence[TrainSequence], clip: float, coef: float, passes: int = 1
    ) -> None:
        """Trains the role "critic" as `train_role` would, with the loss `clipped_value`."""
        fit = partial(self.trainer.train_values, cliprange_value=clip, value_loss_coef=coef)
        self._fit("critic", rows, passes, lambda rows: fit("critic", rows, *self._cut))

    @property
    def _cut(self) -> tuple[int | None, int | None]:
        steps = self._config.gradient_accumulation_steps
        return self._config.mini_bs or (ACCUMULATION_ROWS if steps else None), steps

    def _train_actor(self, rows: Sequence[TrainSequence], loss: LossFn) -> dict[str, float]:
        is_async = bool(self._rollouts.collector.plan.max_staleness)
        metrics = self._driver.train("actor", rows, loss, *self._cut, is_async)
        return metrics | {"sequence_tokens": sum(len(row.tokens) for row in rows)}

    def _fit(self, name: str, rows: Sequence[TrainSequence], passes: int, one_pass: _Pass) -> None:
        reports, rows = self._updates.setdefault(name, []), [*rows]
        wanted = len(reports) + passes
        with self._timed(name):
            while rows and len(reports) < wanted:
                updates = self._driver.updates
                try:
                    reports.append(one_pass(rows))
                except (ValueError, RuntimeError, MemoryError) as error:
                    may_retry = _is_out_of_memory(error) and updates == self._driver.updates
                    if not (may_retry and self._drop_longest_episode(rows)):
                        raise
        for key, value in combine(reports).items() if reports else ():
            if not key.endswith("_time_s"):
                self.metrics[f"{name}/{key}"] = value

    def _drop_longest_episode(self, rows: list[TrainSequence]) -> bool:
        """Leaves out the longest row, if it is an episode that is larger than a micro-batch."""
        longest = max(rows, key=lambda row: len(row.tokens))
        if len(longest.tokens) <= self._driver.memory.limits.budget():
            return False
        for index, sample in enumerate(self.samples):
            if sample.turns and sample.to_train().tokens == longest.tokens:
                failure = Failure("agent error", "Training it ran out of memory.", "OutOfMemory")
                self.samples[index] = replace(sample, reward=math.nan, failure=failure)
                self._rollouts.collector.rewards.note([[self.samples[index]]])
                self.metrics["rollout/out_of_memory"] = sum(
                    each.failure == failure for each in self.samples
                )
                rows.remove(longest)
                return True
        return False

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start, key = time.perf_counter(), f"time/{name}_s"
        yield
        self.metrics[key] = self.metrics.get(key, 0) + time.perf_counter() - start


def _is_out_of_memory(error: Exception) -> bool:
    cause = error.__cause__ or error  # on a CPU, torch raises a plain RuntimeError
    return isinstance(cause, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(cause)
