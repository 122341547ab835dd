"""GRPO and GSPO: sample a group for each prompt, and favour the samples that beat their group.

The losses are imported where they are used, because flags are built without torch.
"""

from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from areno.plugin import Algorithm, RunConfig
from areno_algos.advantages import group_advantages

if TYPE_CHECKING:
    from areno.plugin import Loss, Step


class GroupConfig(RunConfig):
    @model_validator(mode="after")
    def _samples_must_differ(self) -> Self:
        reason = f"{self.algo} learns from how a prompt's samples differ"
        if self.n_samples < 2:
            raise ValueError(f"{reason}, so --n-samples must be at least 2.")
        if self.sampling_params().is_greedy or self.top_k == 1:
            raise ValueError(f"{reason}, so drop --greedy, --temperature 0 or --top-k 1.")
        return self


class GRPOConfig(GroupConfig):
    grpo_clip_eps: float = Field(0.2, gt=0)
    """How far a token's probability ratio may move before it is clipped."""


class GSPOConfig(GroupConfig):
    gspo_clip_eps: float = Field(3e-4, gt=0)
    """How far a sequence's probability ratio may move before it is clipped."""


def _learn_from_groups(step: "Step", loss: "Loss") -> None:
    samples = step.sample()
    advantages = group_advantages([s.reward for s in samples], [s.group for s in samples])
    step.train([s.to_train(a) for s, a in zip(samples, advantages, strict=True)], loss)


class GRPO(Algorithm[GRPOConfig]):
    config_type = GRPOConfig

    def step(self, step: "Step") -> None:
        from areno_algos.losses import grpo

        _learn_from_groups(step, grpo.bind(clip_eps=self.config.grpo_clip_eps))


class GSPO(Algorithm[GSPOConfig]):
    config_type = GSPOConfig

    def step(self, step: "Step") -> None:
        from areno_algos.losses import gspo

        _learn_from_groups(step, gspo.bind(clip_eps=self.config.gspo_clip_eps))
