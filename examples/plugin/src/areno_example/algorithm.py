"""Rejection sampling: imitate the best of each prompt's samples."""

from itertools import groupby

from areno.plugin import Algorithm, RewardConfig


class Config(RewardConfig):
    keep_best: int = 1
    """Samples of each prompt to imitate."""


class BestOfN(Algorithm):
    config_type = Config

    def step(self, step):
        from areno_example.loss import confident  # it brings torch, which `--help` does without

        ranked = sorted(step.sample(), key=lambda sample: (sample.group, -sample.reward))
        groups = (list(group) for _, group in groupby(ranked, lambda sample: sample.group))
        best = [sample for group in groups for sample in group[: self.config.keep_best]]
        step.train([sample.to_train(1.0) for sample in best], confident)
