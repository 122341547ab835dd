"""In PPO (Schulman et al. 2017), a critic gives each token its own advantage."""

from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field

from areno.plugin import CHOSEN, ArenoError, ModelRole, PathOrName, RewardConfig, TrainSequence
from areno_algos.advantages import gae
from areno_algos.options import PolicyConfig
from areno_algos.policy import PolicyAlgorithm

if TYPE_CHECKING:
    from areno.plugin import Step


class PPOConfig(PolicyConfig, RewardConfig):
    loss_settings: ClassVar = {"clip_eps": "clip_eps", "clip_ratio_c": "clip_ratio_c"}
    use_kl_loss: bool = True
    """Add the KL from the reference model to the loss."""
    clip_eps: float = Field(0.2, gt=0)
    """How far a probability ratio may move before it is clipped."""
    clip_ratio_c: float = Field(3.0, gt=1)
    """The largest ratio that counts for a token with a negative advantage."""
    critic_ckpt: PathOrName | None = None
    """What the critic starts from: a language or a reward model. Default: --ckpt."""
    critic_warmup_steps: Annotated[int, CHOSEN] = Field(20, ge=0)
    """Steps in which only the critic trains. Default: 20, or a fifth of a shorter run."""
    critic_lr: float = Field(1e-5, gt=0)
    """The critic's learning rate, which does not decay."""
    value_clip_eps: float = Field(0.5, gt=0)
    """How far a value may move in a step before it is clipped."""
    value_loss_coef: float = Field(0.5, gt=0)
    """The weight of the critic's squared error."""
    gamma: float = Field(1.0, ge=0, le=1)
    """The discount for each token."""
    lam: float = Field(0.95, ge=0, le=1)
    """GAE's lambda."""


class PPO(PolicyAlgorithm[PPOConfig]):
    config_type, loss_name = PPOConfig, "ppo"

    def defaults_for(self, steps: int) -> dict[str, Any]:
        return {"critic_warmup_steps": min(20, steps // 5) if steps else 20}

    def updates_in(self, steps: int) -> int:
        return super().updates_in(max(0, steps - self.config.critic_warmup_steps))

    def check_length(self, steps: int) -> None:
        if steps <= self.config.critic_warmup_steps:
            raise ArenoError(
                f"All {steps} steps would be the critic's warm-up, and the model would not change. "
                f"Lower --critic-warmup-steps from {self.config.critic_warmup_steps}."
            )

    def roles(self) -> list[ModelRole]:
        config = self.config
        path = config.critic_ckpt or config.ckpt
        critic = ModelRole(
            "critic", path, trainable=True, optimizer_lr=config.critic_lr, head="value"
        )
        return [*super().roles(), critic]

    def step(self, step: "Step") -> None:
        from areno_algos.losses import clipped_value

        config, samples = self.config, [s for s in step.sample() if s.to_train().trained_indices()]
        rows = [sample.to_train() for sample in samples]
        for row, sample, values in zip(rows, samples, step.score("critic", rows), strict=True):
            row.values = values
            rewards = dict(zip(row.response_indices(), sample.token_rewards, strict=True))
            row.advantages, row.returns = gae(
                values, row.trained_indices(), rewards, config.gamma, config.lam
            )
        value_loss = clipped_value.bind(clip=config.value_clip_eps, coef=config.value_loss_coef)
        step.train_role("critic", rows, value_loss, config.updates_per_rollout)
        if rows and step.number > config.critic_warmup_steps:
            _whiten(rows)
            self.update(step, rows)


def _whiten(rows: list[TrainSequence]) -> None:
    places = [(row.advantages, index) for row in rows for index in row.trained_indices()]
    every = [advantages[index] for advantages, index in places]
    centre, std = fmean(every), pstdev(every) + 1e-8
    for advantages, index in places:
        advantages[index] = (advantages[index] - centre) / std
