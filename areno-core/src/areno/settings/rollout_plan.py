"""What a command samples and how it scores the samples, whichever class its settings have."""

from dataclasses import dataclass

from areno.batch.sequences import SamplingParams
from areno.rewards.spec import RewardSpec


@dataclass(frozen=True)
class RolloutPlan:
    """The defaults describe a run that samples nothing, as in supervised training."""

    n_samples: int = 0  # of each prompt that is trained on
    params: SamplingParams | None = None
    source: str | None = None  # a registered `SampleSource`, in place of plain completions
    tool_parser: str | None = None
    max_staleness: int = 0
    max_prompt_tokens: int | None = None
    max_cache_tokens: int | None = None

    is_scored: bool = False  # whether the samples that are trained on get rewards
    rewards: tuple[RewardSpec, ...] = ()
    reward_ckpt: str | None = None
    reward_label: str | None = None
    eval_rewards: tuple[RewardSpec, ...] = ()  # for the held-out rows, in place of all others
    whole_turn: bool = True
    truncated_reward: float | None = None
    failure_reward: float | None = None

    reward_workers: int | None = None  # with None, rewards run in this process
    reward_timeout_s: float = 60.0
    reward_retries: int = 0

    @property
    def generates(self) -> bool:
        """Returns whether the model generates at all, if only for the held-out rows."""
        return bool(self.n_samples or self.eval_rewards)

    @property
    def max_new_tokens(self) -> int:
        """Returns the longest response that is trained on."""
        return self.params.max_new_tokens if self.n_samples and self.params else 0
