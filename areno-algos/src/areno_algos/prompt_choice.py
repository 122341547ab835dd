"""Passes over prompts whose samples keep getting one reward, since those give no gradient."""

from collections.abc import Sequence
from itertools import groupby
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from areno.plugin import Example, Sample, Step

# A prompt misses one turn after twice this many equal rewards in a row, and one more for each
# further such number. It is always sampled again, since the policy changes.
_SAMPLES_FOR_A_TURN, _LONGEST_REST = 4, 7


class PromptRecord(NamedTuple):
    pass_rate: float = 0.0  # the mean reward of its last group
    equal_rewards: int = 0  # how many samples in a row have had exactly that reward
    rest: int = 0  # the turns that it has yet to miss


class PromptChooser:
    def __init__(self, records: dict[str, Sequence[float]]) -> None:
        """`records` holds a `PromptRecord` under each row's index, and is changed in place."""
        self._records = records

    def sample(self, step: "Step", examples: "list[Example]") -> "list[Sample]":
        due = [each for each in examples if not self._record_of(each).rest]
        due = due or [min(examples, key=lambda each: self._record_of(each).rest)]
        indices = {each.index for each in due}
        for example in (each for each in examples if each.index not in indices):
            record = self._record_of(example)
            self._records[str(example.index)] = record._replace(rest=max(0, record.rest - 1))
        samples = step.sample(due)
        for _, group in groupby(samples, lambda sample: sample.group):
            self._note([*group])
        passed_over = step.metrics.get("rollout/passed_over", 0) + len(examples) - len(due)
        step.metrics["rollout/passed_over"] = passed_over
        if known := [self._record_of(e) for e in examples if str(e.index) in self._records]:
            step.metrics["rollout/pass_rate"] = fmean(record.pass_rate for record in known)
        return samples

    def _note(self, group: "list[Sample]") -> None:
        before, rewards = self._record_of(group[0].example), [sample.reward for sample in group]
        if min(rewards) < max(rewards):
            record = PromptRecord(fmean(rewards))
        else:
            equal = len(rewards) + before.equal_rewards * (before.pass_rate == rewards[0])
            rest = min(max(0, equal // _SAMPLES_FOR_A_TURN - 1), _LONGEST_REST)
            record = PromptRecord(rewards[0], equal, rest)
        self._records[str(group[0].example.index)] = record

    def _record_of(self, example: "Example") -> PromptRecord:
        return PromptRecord._make(self._records.get(str(example.index), PromptRecord()))
