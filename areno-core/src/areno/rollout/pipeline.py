"""A step's rollouts: of the dataset's rows, of held-out rows, or brought by the sample source."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from areno.base.errors import ArenoError
from areno.batch.sequences import SamplingParams
from areno.data.dataset import Batch, BatchQueue, Position
from areno.data.examples import Example
from areno.rollout.collector import GroupInFlight, RolloutCollector
from areno.rollout.samples import Sample


class StepRollouts:
    """Gives a `Step` its samples. This base samples each held-out row once, with a fixed seed."""

    def __init__(self, collector: RolloutCollector) -> None:
        self.collector = collector

    def more_examples(self) -> list[Example]:
        return []

    def sample(self, examples: Sequence[Example], first_group: int, greedy: bool) -> list[Sample]:
        params = self._params(self.collector.plan.generates, greedy=greedy, seed=0)
        batch = self.collector.begin(examples, 1, params, held_out=True)
        return self.collector.finish(batch, first_group)

    def _params(self, may_sample: bool, **changes: object) -> SamplingParams:
        if not (may_sample and (params := self.collector.plan.params)):
            raise ArenoError("An algorithm that samples needs a config based on RolloutConfig.")
        return params.model_copy(update=changes)


@dataclass(frozen=True)
class _Begun:
    group: GroupInFlight
    due: int  # the last step that may train it


class DatasetRollouts(StepRollouts):
    """Samples each batch in its own step, or up to --max-staleness steps earlier.

    In asynchronous rollout, a step takes whichever groups have finished. A slow group is postponed
    to a later step, by at most `max_staleness` steps, so no row is dropped or repeated.
    """

    def __init__(
        self, collector: RolloutCollector, queue: BatchQueue, seed: int, seeds_drawn: int
    ) -> None:
        super().__init__(collector)
        self.queue, self.seeds_drawn = queue, seeds_drawn
        self._seed, self._seeds = seed, random.Random(seed)
        for _ in range(seeds_drawn):
            self._seeds.getrandbits(64)
        self._ahead: dict[Position, list[_Begun]] = {}

    def start_step(self, step: int, last: int | None) -> tuple[list[Example], dict[str, float]]:
        """Returns the step's examples, and any metrics of getting them."""
        self._step = step
        self._most_ahead = int(min(self.collector.plan.max_staleness, (last or math.inf) - step))
        return self.queue.take(), {}

    def more_examples(self) -> list[Example]:
        return self.queue.take()

    def sample(self, examples: Sequence[Example], first_group: int, greedy: bool) -> list[Sample]:
        collector, is_latest = self.collector, examples is self.queue.latest
        own = self._ahead.pop(self.queue.position, None) if is_latest else None
        if own is None:
            self.seeds_drawn += 1
            own = self._begin(examples, self._seeds.getrandbits(64))
        later = self.queue.peek(self._most_ahead)
        for unclaimed in self._ahead.keys() - {position for _, position in later}:
            collector.drop([each.group for each in self._ahead.pop(unclaimed)])

        def is_ready() -> bool:
            # Running further ahead than one batch only adds age, unless the engine would be idle.
            waiting = [(batch, at) for batch, at in later if at not in self._ahead]
            if waiting and (not self._ahead or collector.is_idle):
                batch, position = waiting[0]
                self._ahead[position] = self._begin(batch, hash((self._seed, position)))
            if is_latest:
                self._postpone_slow(own, later)
            return all(each.group.is_finished for each in own)

        with collector.dropping(lambda: [each.group for each in own]):
            collector.advance_until(is_ready)
        return collector.scored([each.group for each in own], first_group)

    def drop_ahead(self) -> None:
        """Gives up what was sampled for later steps, which will sample their rows again."""
        while self._ahead:
            self.collector.drop([each.group for each in self._ahead.popitem()[1]])

    def _postpone_slow(self, own: list[_Begun], later: Sequence[Batch]) -> None:
        """Swaps the unfinished groups of `own` for finished ones, if that completes the step."""
        slow = sorted((each.due, i) for i, each in enumerate(own) if not each.group.is_finished)
        finished = [
            (self._step + distance, batch, position, index)
            for distance, (batch, position) in enumerate(later, 1)
            for index, each in enumerate(self._ahead.get(position, ()))
            if position[0] == self.queue.position[0] and each.group.is_finished  # in one epoch
        ]
        swaps = [*zip(slow, finished, strict=False)]
        if len(swaps) == len(slow) and all(step <= due for (due, _), (step, *_) in swaps):
            for (_, mine), (_, batch, position, theirs) in swaps:
                ahead = self._ahead[position]
                own[mine], ahead[theirs] = ahead[theirs], own[mine]
                self.queue.trade(mine, batch, theirs)

    def _begin(self, examples: Sequence[Example], seed: int) -> list[_Begun]:
        plan = self.collector.plan
        params = self._params(plan.n_samples > 0, seed=seed)
        batch = self.collector.begin(examples, plan.n_samples, params)
        return [_Begun(group, self._step + plan.max_staleness) for group in batch.groups]


class SourceRollouts(DatasetRollouts):
    """Takes each step's samples from a source that reads no dataset."""

    def start_step(self, step: int, last: int | None) -> tuple[list[Example], dict[str, float]]:
        self._taken, metrics = self.collector.source.take()
        return [sample.example for sample in self._taken], metrics

    def sample(self, examples: Sequence[Example], first_group: int, greedy: bool) -> list[Sample]:
        taken, self._taken = self._taken, []
        self.collector.rewards.note([[*own] for _, own in groupby(taken, lambda each: each.group)])
        return [replace(sample, group=first_group + sample.group) for sample in taken]
