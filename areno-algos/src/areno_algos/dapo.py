"""DAPO (Yu et al. 2025) adds clip-higher, dynamic sampling and over-long shaping to GRPO."""

from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field, model_validator

from areno_algos.group import ClippedConfig, GroupAlgorithm

if TYPE_CHECKING:
    from areno.plugin import Sample, Step


class DAPOConfig(ClippedConfig):
    loss_settings: ClassVar = {"clip_low": "clip_eps", "clip_high": "clip_eps_high"}
    clip_eps_high: float = Field(0.28, gt=0)
    """How far above 1 a probability ratio may rise before it is clipped."""
    max_sampling_tries: int = Field(3, ge=1, le=1024)
    """The most batches that a step samples, to fill itself with groups whose rewards differ."""
    overlong_buffer: int | None = Field(None, ge=0)
    """The last tokens of --max-new-tokens, over which a penalty grows. Default: a fifth."""
    overlong_penalty: float = Field(1.0, ge=0)
    """What a response of the greatest length loses."""

    @model_validator(mode="after")
    def _buffer_fits(self) -> Self:
        if (self.overlong_buffer or 0) > self.max_new_tokens:
            raise ValueError("--overlong-buffer cannot be more than --max-new-tokens.")
        if not self._buffer:
            self.refuse_given("with an --overlong-buffer of 0", "overlong_penalty")
        return self

    @property
    def compares_samples(self) -> bool:
        return True

    @property
    def _buffer(self) -> int:
        return self.max_new_tokens // 5 if self.overlong_buffer is None else self.overlong_buffer

    def length_penalty(self, length: int) -> float:
        excess = length - (self.max_new_tokens - self._buffer)
        return self.overlong_penalty * excess / self._buffer if excess > 0 else 0.0


class DAPO(GroupAlgorithm[DAPOConfig]):
    config_type, loss_name = DAPOConfig, "dapo"

    def gather(self, step: "Step") -> "list[Sample]":
        """Samples until it has a batch of groups whose rewards differ before length shaping.

        The result has fewer groups if the tries or the data run out.
        """
        config, groups = self.config, []
        for attempt in range(config.max_sampling_tries):
            if not (examples := step.more_examples() if attempt else step.examples):
                break
            samples = self.sample(step, examples)
            fresh = (list(group) for _, group in groupby(samples, lambda sample: sample.group))
            groups += [group for group in fresh if _has_signal(group)]
            if len(groups) >= config.batch_size:
                break
        del groups[config.batch_size :]
        step.metrics["rollout/kept_groups"] = len(groups)
        return [
            replace(s, reward=s.reward - config.length_penalty(max(s.turn_lengths)))
            for group in groups
            for s in group
        ]


def _has_signal(group: "list[Sample]") -> bool:
    """A sample that is alone is compared with its baseline's mean, if it has one."""
    baseline = group[0].baseline[:1] if len(group) == 1 and group[0].baseline else ()
    return len({*(sample.reward for sample in group), *baseline}) > 1
