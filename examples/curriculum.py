"""GRPO on the shortest prompts first. Longer ones open up once the model does well."""

import random
from statistics import fmean

from areno_algos.group import GRPO, GRPOConfig


class CurriculumConfig(GRPOConfig):
    promote_at: float = 0.5
    """The mean reward at which longer prompts open up."""


class Curriculum(GRPO):
    config_type = CurriculumConfig

    def prepare(self, steps):
        examples = next(iter(steps)).examples_at()
        self.order = [each.index for each in sorted(examples, key=lambda each: each.length)]

    def gather(self, step):
        size = self.config.batch_size
        opened = self.order[: size * self.state.setdefault("level", 1)]
        chosen = random.sample(opened, min(size, len(opened)))  # the run seeds each step
        samples = step.sample(list(step.examples_at(chosen)))
        if samples and fmean(each.reward for each in samples) >= self.config.promote_at:
            self.state["level"] += 1
        step.metrics["curriculum/open_rows"] = len(opened)
        return samples
