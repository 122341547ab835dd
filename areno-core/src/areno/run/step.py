"""What an algorithm can do within one step."""

import time
from collections.abc import Sequence

from areno.learner.learner import LossFn
from areno.run.config import RunConfig
from areno.run.data import Example
from areno.run.sampling import Sample, Sampler, sample_metrics
from areno.sequences import TrainSequence
from areno.trainer import Trainer

# The original's --mini-bs, which its --gradient-accumulation-steps counts in.
_ACCUMULATION_ROWS = 16


class Step:
    def __init__(
        self, config: RunConfig, trainer: Trainer, sampler: Sampler, examples: list[Example]
    ) -> None:
        self.metrics: dict[str, float] = {}
        self.samples: list[Sample] = []
        self._config = config
        self._trainer = trainer
        self._sampler = sampler
        self._examples = examples

    def sample(self) -> list[Sample]:
        """`n_samples` scored answers to each prompt of the step. The unscored are left out."""
        config, start = self._config, time.perf_counter()
        samples = self._sampler.sample(self._examples, config.n_samples, config.sampling_params())
        self.samples += samples
        self.metrics |= sample_metrics(self.samples, "rollout")
        self._add_time("time/rollout_s", start)
        return [sample for sample in samples if sample.scored]

    def train(self, sequences: Sequence[TrainSequence], loss: LossFn) -> None:
        if not sequences:
            return
        steps, start = self._config.gradient_accumulation_steps, time.perf_counter()
        mini_bs = self._config.mini_bs or (_ACCUMULATION_ROWS if steps else None)
        for name, value in self._trainer.train(sequences, loss, mini_bs, steps).items():
            if not name.endswith("_time_s"):
                self.metrics[f"train/{name}"] = value
        self._add_time("time/train_s", start)

    def _add_time(self, name: str, start: float) -> None:
        self.metrics[name] = self.metrics.get(name, 0) + time.perf_counter() - start
