"""The pipeline samples each batch in its own step, or up to --max-staleness steps earlier."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from areno.base.errors import ArenoError
from areno.data.dataset import BatchQueue, Position
from areno.data.examples import Example
from areno.rollout.collector import GroupInFlight, RolloutCollector
from areno.rollout.samples import Sample
from areno.settings.run import RolloutConfig, RunConfig


class Seeds:
    """`Seeds` gives one seed to each rollout of a run. The count drawn is its only state."""

    def __init__(self, seed: int, drawn: int = 0) -> None:
        self.drawn = 0
        self._random = random.Random(seed)
        for _ in range(drawn):
            self.draw()

    def draw(self) -> int:
        self.drawn += 1
        return self._random.getrandbits(64)


@dataclass(frozen=True)
class _Begun:
    group: GroupInFlight
    due: int  # the last step that may train it


class Pipeline:
    """A step takes whichever groups have finished. One that is slow trades places in the queue with
    a finished one, but never moves past the step that it is due at. So no sample is staler than the
    limit, and no row is dropped or repeated."""

    def __init__(self, sampler: RolloutCollector, config: RunConfig, rollouts_drawn: int) -> None:
        self.sampler, self.seeds = sampler, Seeds(config.seed, rollouts_drawn)
        self._config = config
        self._ahead: dict[int, list[_Begun]] = {}  # keyed by the id() of the list of examples

    def for_training(
        self, examples: Sequence[Example], step: int, queue: BatchQueue
    ) -> list[Sample]:
        """Returns the samples of `examples`, which may be edited to hold rows of later batches."""
        config = self._rollout_config
        own = self._ahead.pop(id(examples), None) or self._begin(examples, self.seeds.draw(), step)
        later = queue.peek(int(min(config.max_staleness, (config.max_steps or math.inf) - step)))
        for unclaimed in self._ahead.keys() - {id(batch) for batch, _ in later}:
            self.sampler.drop([each.group for each in self._ahead.pop(unclaimed)])

        def is_ready() -> bool:
            # Running further ahead than one batch only adds age, unless the engine would be idle.
            waiting = [(batch, at) for batch, at in later if id(batch) not in self._ahead]
            if waiting and (not self._ahead or self.sampler.is_idle):
                batch, position = waiting[0]
                self._ahead[id(batch)] = self._begin(batch, hash((config.seed, position)), step)
            if examples is queue.latest:
                self._trade(own, step, queue, later)
            return all(each.group.is_finished for each in own)

        with self.sampler.dropping(lambda: [each.group for each in own]):
            self.sampler.advance_until(is_ready)
        return self.sampler.scored([each.group for each in own])

    def drop_ahead(self) -> None:
        """Gives up what was sampled for later steps, which will sample their rows again."""
        while self._ahead:
            self.sampler.drop([each.group for each in self._ahead.popitem()[1]])

    def _trade(
        self,
        own: list[_Begun],
        step: int,
        queue: BatchQueue,
        later: Sequence[tuple[list[Example], Position]],
    ) -> None:
        """Trades the unfinished groups of `own` for finished ones, once that completes the step."""
        slow = sorted((each.due, i) for i, each in enumerate(own) if not each.group.is_finished)
        finished = [
            (step + distance, batch, index)
            for distance, (batch, (epoch, _)) in enumerate(later, 1)
            for index, each in enumerate(self._ahead.get(id(batch), ()))
            if epoch == queue.position[0] and each.group.is_finished
        ]
        trades = [*zip(slow, finished, strict=False)]
        if len(trades) == len(slow) and all(at <= due for (due, _), (at, _, _) in trades):
            for (_, mine), (_, batch, theirs) in trades:
                ahead = self._ahead[id(batch)]
                own[mine], ahead[theirs] = ahead[theirs], own[mine]
                queue.trade(mine, batch, theirs)

    def for_evaluation(self, examples: Sequence[Example], greedy: bool) -> list[Sample]:
        params = self._rollout_config.sampling_params().model_copy(
            update={"greedy": greedy, "seed": 0}
        )
        return self.sampler.finish(self.sampler.begin(examples, 1, params, held_out=True))

    def _begin(self, examples: Sequence[Example], seed: int, step: int) -> list[_Begun]:
        config = self._rollout_config
        params = config.sampling_params().model_copy(update={"seed": seed})
        batch = self.sampler.begin(examples, config.n_samples, params)
        return [_Begun(group, step + config.max_staleness) for group in batch.groups]

    @property
    def _rollout_config(self) -> RolloutConfig:
        if not isinstance(self._config, RolloutConfig):
            raise ArenoError("An algorithm that samples needs a config based on RolloutConfig.")
        return self._config
