"""The pipeline samples each batch in its own step, or up to --max-staleness steps earlier."""

import math
import random
from collections.abc import Sequence

from areno.base.errors import ArenoError
from areno.run.config import RolloutConfig, RunConfig
from areno.run.data import BatchQueue
from areno.run.examples import Example
from areno.run.rollout.samples import Sample
from areno.run.rollout.sampling import RolloutBatch, Sampler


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


class Pipeline:
    """A pipeline keeps batches in the order that they were taken. So no sample is staler than the
    limit, none is dropped for being slow, and a resume resamples only the batches ahead."""

    def __init__(self, sampler: Sampler, config: RunConfig, rollouts_drawn: int) -> None:
        self.sampler, self.seeds = sampler, Seeds(config.seed, rollouts_drawn)
        self._config = config
        self._ahead: dict[int, RolloutBatch] = {}  # keyed by the id() of the list of examples

    def for_training(
        self, examples: Sequence[Example], step: int, queue: BatchQueue
    ) -> list[Sample]:
        config = self._rollout_config
        begun = self._ahead.pop(id(examples), None)
        batch = begun or self._begin(examples, self.seeds.draw())
        steps_left = (config.max_steps or math.inf) - step
        ahead: dict[int, RolloutBatch] = {}
        for later, position in queue.peek(int(min(config.max_staleness, steps_left))):
            begun = self._ahead.pop(id(later), None)
            ahead[id(later)] = begun or self._begin(later, hash((config.seed, position)))
        for unclaimed in self._ahead.values():
            self.sampler.drop(unclaimed)
        self._ahead = ahead
        return self.sampler.finish(batch)

    def for_evaluation(self, examples: Sequence[Example], greedy: bool) -> list[Sample]:
        params = self._rollout_config.sampling_params().model_copy(
            update={"greedy": greedy, "seed": 0}
        )
        return self.sampler.finish(self.sampler.begin(examples, 1, params, held_out=True))

    def _begin(self, examples: Sequence[Example], seed: int) -> RolloutBatch:
        config = self._rollout_config
        params = config.sampling_params().model_copy(update={"seed": seed})
        return self.sampler.begin(examples, config.n_samples, params)

    @property
    def _rollout_config(self) -> RolloutConfig:
        if not isinstance(self._config, RolloutConfig):
            raise ArenoError("An algorithm that samples needs a config based on RolloutConfig.")
        return self._config
