"""Advantage estimators, which turn a step's rewards into advantages."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import mean, pstdev
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from areno.plugin import Sample

_MOST_DEVIATIONS = 100  # a baseline of equal rewards has no deviation to divide by
_NO_DEVIATION = 1e-6  # terms that cancel leave only this much


def group_advantages(
    rewards: Sequence[float],
    groups: Sequence[Hashable],
    *,
    scale: bool = True,
    leave_one_out: bool = False,
    eps: float = 1e-8,
) -> list[float]:
    """Returns each reward minus its group's mean, divided by the group's standard deviation.

    With `leave_one_out`, the mean is that of the other samples. Without `scale`, nothing is
    divided. Groups are matched by id, so a lost sample shifts no other. The deviation always
    covers the whole group: without the one sample that stands out, it could be nearly zero.
    """
    members = defaultdict(list)
    for index, (group, _) in enumerate(zip(groups, rewards, strict=True)):
        members[group].append(index)

    advantages = [0.0] * len(rewards)
    for indices in members.values():
        scores = [rewards[index] for index in indices]
        # Rewards such as 0.1 + 0.2 and 0.3 differ by rounding alone, which teaches nothing.
        if math.isclose(min(scores), max(scores), rel_tol=1e-12):
            continue
        centre = mean(scores)
        gain = len(scores) / (len(scores) - 1) if leave_one_out else 1
        std = pstdev(scores) + eps if scale else 1
        for index in indices:
            advantages[index] = gain * (rewards[index] - centre) / std
    return advantages


def normalised(samples: "Sequence[Sample]") -> list[float]:
    return _of_samples(samples)


def centred(samples: "Sequence[Sample]") -> list[float]:
    return _of_samples(samples, scale=False)


def leave_one_out(samples: "Sequence[Sample]") -> list[float]:
    return _of_samples(samples, scale=False, leave_one_out=True)


def gdpo(samples: "Sequence[Sample]") -> list[float]:
    """Normalises each reward term within its group, and then their weighted sum over the step (Liu
    et al. 2026). A term with a small spread is then not drowned by one with a large spread."""
    totals, sizes = [0.0] * len(samples), Counter(sample.group for sample in samples)
    # A fixed reward, such as --truncated-reward, has no terms. Its group is compared whole.
    whole = {s.group for s in samples if s.overran or s.failure or sizes[s.group] == 1}
    terms = [{} if sample.group in whole else _terms_of(sample) for sample in samples]
    for name in dict.fromkeys(name for each in terms for name in each):
        own = [index for index, each in enumerate(terms) if name in each]
        values, groups = [terms[i][name] for i in own], [samples[i].group for i in own]
        for index, advantage in zip(own, group_advantages(values, groups), strict=True):
            totals[index] += samples[index].reward_weights.get(name, 1.0) * advantage
    for index, advantage in enumerate(normalised(samples)):
        totals[index] += advantage * (samples[index].group in whole)
    # Each group's mean is 0 already. Leaving it so keeps a group with no signal at exactly 0.
    deviation = math.sqrt(mean(total**2 for total in totals))
    return [total / deviation if deviation > _NO_DEVIATION else 0.0 for total in totals]


def _terms_of(sample: "Sample") -> dict[str, float]:
    """Whatever else is in the reward, such as DAPO's penalty, is one more term, named ""."""
    summed = sum(sample.reward_weights.get(name, 1.0) * v for name, v in sample.rewards.items())
    is_rounding = math.isclose(sample.reward, summed, abs_tol=1e-12)
    return {**sample.rewards, "": 0.0 if is_rounding else sample.reward - summed}


def _of_samples(
    samples: "Sequence[Sample]", scale: bool = True, leave_one_out: bool = False
) -> list[float]:
    """A sample that is alone in its group is compared with its baseline, if it has one."""
    rewards, groups = [sample.reward for sample in samples], [sample.group for sample in samples]
    advantages = group_advantages(rewards, groups, scale=scale, leave_one_out=leave_one_out)
    sizes = Counter(groups)
    for index, sample in enumerate(samples):
        if sizes[sample.group] == 1 and (baseline := getattr(sample, "baseline", None)):
            centre, deviation = baseline
            if not math.isclose(sample.reward, centre, rel_tol=1e-12):
                gap = sample.reward - centre
                spread = max(deviation + 1e-8, abs(gap) / _MOST_DEVIATIONS)
                advantages[index] = gap / spread if scale else gap
    return advantages


def gae(
    values: Sequence[float],
    actions: Sequence[int],
    rewards: Mapping[int, float],
    gamma: float,
    lam: float,
) -> tuple[list[float], list[float]]:
    """Returns advantages and returns by generalised advantage estimation (Schulman et al. 2016).

    `rewards` is keyed by token index. Time passes only at the tokens in `actions`, so tool output
    between them is neither discounted nor an end of the episode. A reward on any other token is
    credited to the action before it.
    """
    advantages, returns = [0.0] * len(values), [0.0] * len(values)
    following, next_value, running = len(values), 0.0, 0.0
    for index in reversed(actions):
        paid = sum(rewards.get(place, 0.0) for place in range(index, following))
        running = paid + gamma * next_value - values[index] + gamma * lam * running
        advantages[index], returns[index] = running, running + values[index]
        following, next_value = index, values[index]
    return advantages, returns
