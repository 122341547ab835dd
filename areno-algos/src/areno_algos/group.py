"""Group algorithms, such as GRPO: each sample is compared with the others of its prompt."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from pydantic import Field, model_validator

from areno.plugin import ArenoError, PathOrName, RewardConfig, TrainSequence, load_named
from areno_algos import GROUP_ADVANTAGES
from areno_algos.options import PolicyConfig
from areno_algos.policy import PolicyAlgorithm
from areno_algos.prompt_choice import PromptChooser

if TYPE_CHECKING:
    from areno.plugin import Example, Sample, Step


class GroupConfig(PolicyConfig, RewardConfig):
    advantage: PathOrName | None = None
    """Another advantage: a registered name, or FILE:FUNCTION."""
    advantage_params: dict[str, Any] = Field(default={})
    """Keyword arguments for --advantage."""
    choose_prompts: bool = False
    """Sample less often the prompts whose samples are always right, or always wrong."""

    @property
    def compares_samples(self) -> bool:
        """Returns whether advantages compare a group's samples. A custom function may not."""
        return self.advantage in (None, *GROUP_ADVANTAGES)

    @model_validator(mode="after")
    def _samples_must_differ(self) -> Self:
        if not self.advantage:
            self.refuse_given("without --advantage", "advantage_params")
        is_in_turn = self.dataset_path and not self.max_staleness
        if self.choose_prompts and not (is_in_turn and self.compares_samples):
            raise ValueError(
                "--choose-prompts needs a dataset, a stock --advantage and no --max-staleness."
            )
        if not self.compares_samples:
            return self
        reason = f"{self.algo} learns from how a prompt's samples differ"
        if self.n_samples < 2:
            raise ValueError(f"{reason}, so --n-samples must be at least 2.")
        if self.sampling_params().is_greedy or self.top_k == 1:
            raise ValueError(f"{reason}, so drop --greedy, --temperature 0 or --top-k 1.")
        return self


G = TypeVar("G", bound=GroupConfig)


class GroupAlgorithm(PolicyAlgorithm[G]):
    """A group algorithm gets its advantages from the rewards of each prompt's samples."""

    advantage_name = "normalised"

    def __init__(self, config: G) -> None:
        super().__init__(config)
        name = config.advantage or self.advantage_name
        self._advantage = load_named("advantages", name, config.advantage_params)

    def gather(self, step: "Step") -> "list[Sample]":
        """Returns the samples that the step trains on."""
        return self.sample(step, step.examples)

    def sample(self, step: "Step", examples: "list[Example]") -> "list[Sample]":
        """Samples those of `examples` that --choose-prompts does not pass over."""
        if not (self.config.choose_prompts and examples):
            return step.sample(examples)
        return PromptChooser(self.state.setdefault("prompt_records", {})).sample(step, examples)

    def step(self, step: "Step") -> None:
        if (samples := self.gather(step)) is None:
            raise ArenoError("`gather` must return a list of samples.")
        if samples:
            advantages = self._advantage(samples, **self.config.advantage_params)
            advantages = advantages.tolist() if hasattr(advantages, "tolist") else advantages
            if not isinstance(advantages, Sequence) or len(advantages) != len(samples):
                raise ArenoError("An advantage function must give a list, one entry a sample.")
            self.update(step, list(map(_row, samples, advantages)))


def _row(sample: "Sample", advantage: Any) -> TrainSequence:
    advantage = advantage.tolist() if hasattr(advantage, "tolist") else advantage
    length = len(sample.response.resp_tokens)
    each = advantage if isinstance(advantage, Sequence) else [advantage] * length
    if len(each) != length or not all(
        isinstance(a, int | float) and math.isfinite(a) for a in each
    ):
        raise ArenoError(
            f"An advantage must be a finite number, or one for each of the sample's {length} "
            f"tokens. It was {advantage!r:.80}."
        )
    return sample.to_train(each)


class GRPOConfig(GroupConfig):
    loss_settings: ClassVar = {"clip_eps": "grpo_clip_eps"}
    grpo_clip_eps: float = Field(0.2, gt=0)
    """How far a token's probability ratio may move before it is clipped."""


class GRPO(GroupAlgorithm[GRPOConfig]):
    config_type, loss_name = GRPOConfig, "grpo"


class GSPOConfig(GroupConfig):
    loss_settings: ClassVar = {"clip_eps": "gspo_clip_eps"}
    gspo_clip_eps: float = Field(3e-4, gt=0)
    """How far a sequence's probability ratio may move before it is clipped."""


class GSPO(GroupAlgorithm[GSPOConfig]):
    config_type, loss_name = GSPOConfig, "gspo"


class ClippedConfig(GroupConfig):
    loss_settings: ClassVar = {"clip_eps": "clip_eps"}
    clip_eps: float = Field(0.2, gt=0)
    """How far a probability ratio may move before it is clipped."""


class RLOO(GroupAlgorithm[ClippedConfig]):
    config_type, loss_name, advantage_name = ClippedConfig, "rloo", "leave_one_out"


class DrGRPOConfig(ClippedConfig):
    loss_settings: ClassVar = {"clip_eps": "clip_eps", "max_new_tokens": "max_new_tokens"}


class DrGRPO(GroupAlgorithm[DrGRPOConfig]):
    config_type, loss_name, advantage_name = DrGRPOConfig, "dr_grpo", "centred"


class CISPOConfig(GroupConfig):
    loss_settings: ClassVar = {"clip_high": "clip_eps_high"}
    clip_eps_high: float = Field(4.0, gt=0)
    """How far above 1 a probability ratio may rise before it is clipped."""


class CISPO(GroupAlgorithm[CISPOConfig]):
    config_type, loss_name = CISPOConfig, "cispo"
