"""A `Sample` is one scored completion or episode. Its rewards and lengths become metrics."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, repeat
from statistics import fmean, pstdev
from typing import Any, Protocol

from areno.batch.sequences import RolloutSequence, TrainSequence
from areno.data.examples import Example
from areno.data.layouts import tools_of
from areno.data.rows import Row
from areno.rewards.calling import Failure
from areno.rewards.record import RewardRecord

MAX_FIELDS = 32  # of `reward_details`, that become metrics
_LONGEST_FIELD_NAME, _LARGEST_FIELD = 64, 1e38  # trackers store fp32


class Turn(Protocol):
    @property
    def prompt_tokens(self) -> list[int]: ...

    @property
    def response(self) -> RolloutSequence: ...


class Trajectory(Protocol):
    """A sample of several turns, such as an agent's episode."""

    @property
    def turns(self) -> Sequence[Turn]: ...

    @property
    def prompt(self) -> Any:
        """Returns the text or the messages that began it, for a row that has no prompt."""

    def to_row(self) -> TrainSequence:
        """Returns one training row that holds every turn, without advantages."""

    def record(self, row: Row) -> RewardRecord:
        """Returns what reward functions receive."""

    def log_fields(self) -> dict[str, Any]:
        """Returns what samples.jsonl has beside the usual fields, such as `messages`."""


@dataclass(frozen=True)
class Sample:
    example: Example
    group: int  # the same for the samples of one prompt
    response: RolloutSequence  # for an episode, every turn's response in order
    reward: float = math.nan  # NaN if it got no score
    rewards: dict[str, float] = field(default_factory=dict)  # each term, before its weight
    failure: Failure | None = None
    trajectory: Trajectory | None = None  # None for a single completion
    turn_rewards: Sequence[float] = ()  # the part of `reward` that each turn earned
    overran: bool = False  # it ran into a limit, and so gets the reward for that
    # A term may give further fields beside its score.
    reward_details: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # Where a sample may be alone in its group, this is the mean and deviation of recent rewards.
    baseline: tuple[float, float] | None = None
    reward_weights: Mapping[str, float] = field(default_factory=dict)  # by term; 1 if left out

    @property
    def scored(self) -> bool:
        return not math.isnan(self.reward)

    @property
    def is_left_out(self) -> bool:
        return bool(self.failure) and not (self.scored and self.response.resp_tokens)

    def with_failure_reward(self, reward: float | None) -> "Sample":
        if reward is None or not self.failure:
            return self
        return replace(self, reward=reward, turn_rewards=())

    @property
    def row(self) -> Row:
        return self.example.row

    @property
    def prompt(self) -> Any:
        if isinstance(own := self.row.get("prompt"), str | list):
            return own
        return self.trajectory.prompt if self.trajectory else ""

    @property
    def turns(self) -> Sequence[Turn]:
        return self.trajectory.turns if self.trajectory else ()

    @property
    def turn_lengths(self) -> list[int]:
        responses = [turn.response for turn in self.turns] or [self.response]
        return [len(response.resp_tokens) for response in responses]

    @property
    def token_rewards(self) -> list[float]:
        """Returns each response token's reward. A turn's reward is on its last token, and the
        rest of `reward` is on the response's last token."""
        rewards = [0.0] * len(self.response.resp_tokens)
        for end, reward in zip(accumulate(self.turn_lengths), self.turn_rewards, strict=False):
            rewards[end - 1] = reward
        rewards[-1] += self.reward - sum(self.turn_rewards)
        return rewards

    def to_train(self, advantage: float | Sequence[float] = 0.0) -> TrainSequence:
        """Returns a training row. `advantage` is one number, or one for each response token."""
        if self.trajectory is None:
            return TrainSequence.from_rollout(self.example.prompt_tokens, self.response, advantage)
        row = self.trajectory.to_row()
        each = iter(advantage) if isinstance(advantage, Sequence) else repeat(advantage)
        row.advantages = [0.0 if in_prompt else next(each) for in_prompt in row.prompt_mask]
        return row

    def summary(self) -> dict[str, Any]:
        """Returns this sample's entry in samples.jsonl."""
        summary = {
            "group": self.group,
            "row": self.example.index,
            "prompt": self.prompt,
            "completion": self.response.text,
            "reward": self.reward if self.scored else None,
            "rewards": self.rewards,
            "finish_reason": self.response.finish_reason,
        }
        if (answer := self.row.get("answer")) is not None:
            summary["answer"] = answer
        if tools := None if self.turns else tools_of(self.row):
            summary["tools"] = tools
        if session := self.example.session:
            summary["session_id"] = session
        if self.reward_details:
            summary["reward_details"] = self.reward_details
        summary |= self.trajectory.log_fields() if self.trajectory else {}
        if self.failure:
            summary["failure"] = self.failure.cause
            summary["detail"] = self.failure.error_type  # its message may quote a key
        return summary


def with_failures(rewards: Sequence[float | None]) -> list[float]:
    """Counts each missing reward as 0, or as the lowest known if that is lower. The result is
    empty if every one is missing."""
    known = [reward for reward in rewards if reward is not None]
    lowest = min([0.0, *known])
    return [lowest if reward is None else reward for reward in rewards] if known else []


def evaluated_rewards(samples: Sequence[Sample]) -> list[float]:
    return with_failures([sample.reward if sample.scored else None for sample in samples])


def sample_metrics(samples: Sequence[Sample], prefix: str, rewarded: bool) -> dict[str, float]:
    logprobs = [logprob for sample in samples for logprob in sample.response.resp_logprobs]
    metrics = {
        "generated_tokens": len(logprobs),
        "response_length": len(logprobs) / len(samples),
        "truncated_frac": fmean(sample.response.finish_reason == "length" for sample in samples),
    }
    if prefix == "rollout" and logprobs:  # greedy tokens give no estimate of the entropy
        metrics["entropy"] = -fmean(logprobs)
    causes = Counter(sample.failure.cause for sample in samples if sample.failure)
    if samples[0].trajectory is not None:
        metrics["turns"] = fmean(len(sample.turns) for sample in samples)
        metrics |= {
            "agent_errors": causes.pop("agent error", 0),
            "agent_crashes": causes.pop("agent crash", 0),
        }
        metrics["agent_timeouts"] = causes.pop("agent timeout", 0)
    if rewarded:
        metrics |= {"reward_failures": causes.total(), "reward_timeouts": causes["timeout"]}
        metrics["reward_errors"] = causes["error"]
        rewards = [sample.reward for sample in samples if sample.scored]
        if prefix != "rollout":
            metrics["unscored_frac"] = 1 - len(rewards) / len(samples)
            if 0 < len(rewards) < len(samples):
                metrics["scored_mean"] = fmean(rewards)
            rewards = evaluated_rewards(samples)
        if rewards:
            metrics["rewards_mean"] = fmean(rewards)
        by_group = defaultdict(list)
        for sample in (sample for sample in samples if sample.scored):
            by_group[sample.group].append(sample.reward)
        if groups := [rewards for rewards in by_group.values() if len(rewards) > 1]:
            metrics["rewards_std"] = fmean(map(pstdev, groups))
            metrics["no_signal_frac"] = fmean(min(each) == max(each) for each in groups)
        for name in dict.fromkeys(name for sample in samples for name in sample.rewards):
            terms = [s.rewards.get(name) for s in samples if name in s.rewards or s.failure]
            known = [term for term in terms if term is not None]
            metrics[f"reward/{name}"] = fmean(
                known if prefix == "rollout" else with_failures(terms)
            )
        metrics |= _field_means(samples)
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def reward_parts(metrics: Mapping[str, float], prefix: str = "") -> dict[str, float]:
    """Returns the means of a reward's terms and fields, under names short enough for a terminal."""
    terms, fields = (
        {key.removeprefix(start): mean for key, mean in metrics.items() if key.startswith(start)}
        for start in (f"{prefix}reward/", f"{prefix}reward_details/")
    )
    if len(terms) > 1:
        return terms | fields
    return {name.removeprefix(f"{next(iter(terms), '')}/"): mean for name, mean in fields.items()}


def _field_means(samples: Sequence[Sample]) -> dict[str, float]:
    """Averages the commonest numeric fields, each over the samples that have it. True is 1."""
    values = defaultdict(list)
    for term, fields in (each for sample in samples for each in sample.reward_details.items()):
        for name, value in fields.items():
            is_number = isinstance(value, int | float) and abs(value) < _LARGEST_FIELD
            if is_number and name.isprintable() and len(name) <= _LONGEST_FIELD_NAME:
                values[f"reward_details/{term}/{name}"].append(value)
    commonest = sorted(values, key=lambda key: -len(values[key]))[:MAX_FIELDS]
    return {key: fmean(values[key]) for key in commonest}
