"""Gives samples their rewards, and stops a run in which most get none."""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from areno.base.errors import ArenoError
from areno.chat.chat import Chat
from areno.rewards.calling import Failure, Scored
from areno.rewards.record import RewardRecord
from areno.rewards.scorer import Pending, Score, Scorer
from areno.rollout.records import RewardRecords
from areno.rollout.reward_role import RewardRole
from areno.rollout.samples import Sample
from areno.settings.rollout_plan import RolloutPlan
from areno.trainer.driver import Driver

# The share of unscored samples is measured over at least this many of the latest groups.
_RECENT_GROUPS = 16
_MOST_WARNINGS = 10
# A score must be smaller than this in size. A much larger one would overflow the gradient's norm.
MAX_SCORE = 1e9


@dataclass(frozen=True)
class RewardSources:
    """A sample's reward is the sum of the terms from these sources."""

    scorer: Scorer | None = None
    model: RewardRole | None = None
    from_source: bool = False  # whether the terms that a sample arrives with count

    def __bool__(self) -> bool:
        return bool(self.scorer or self.model or self.from_source)


@dataclass(frozen=True)
class PartlyScored:
    """A group that the reward functions have scored, and the reward model has not."""

    group: Sequence[Sample]
    records: list[RewardRecord]
    scores: list[Score]  # one for each record


class RewardManager:
    def __init__(
        self,
        plan: RolloutPlan,
        driver: Driver,
        chat: Chat,
        for_training: RewardSources,
        for_evaluation: RewardSources,
        notice: Callable[[str], None],
    ) -> None:
        self.for_training, self._for_evaluation = for_training, for_evaluation
        self._plan, self._driver, self._chat, self._notice = plan, driver, chat, notice
        self._latest: deque[list[Sample]] = deque()
        self._reported: set[tuple[str, str]] = set()

    def sources(self, held_out: bool) -> RewardSources:
        return self._for_evaluation if held_out and self._for_evaluation else self.for_training

    def records(self, group: Sequence[Sample], metadata: Mapping[str, int]) -> list[RewardRecord]:
        """Returns the records of the samples of one row that can be scored."""
        indices = [index for index, sample in enumerate(group) if _is_whole(sample)]
        records = [*self._records.of([group[index] for index in indices])] if indices else []
        for index, record in zip(indices, records, strict=True):
            record.metadata = {"prompt_index": 0, "sample_index": index, **metadata}
        return records

    def start(
        self, group: Sequence[Sample], metadata: Mapping[str, int], held_out: bool = False
    ) -> Pending[list[Sample]]:
        """Starts scoring the samples of one row."""
        pending = self.start_functions(group, metadata, held_out)
        return Pending(lambda: self.finish([pending.result()], held_out)[0], pending.calls)

    def start_functions(
        self, group: Sequence[Sample], metadata: Mapping[str, int], held_out: bool = False
    ) -> Pending[PartlyScored]:
        sources, records = self.sources(held_out), self.records(group, metadata)
        pending = Pending(lambda: [Score()] * len(records))
        if sources.scorer and records:
            pending = sources.scorer.submit(records)
        for call in pending.calls:
            call.add_done_callback(self._driver.service.wake)
        return Pending(lambda: PartlyScored(group, records, pending.result()), pending.calls)

    def finish(self, parts: Sequence[PartlyScored], held_out: bool = False) -> list[list[Sample]]:
        """Returns each group's scored samples. The reward model reads all of them as one batch."""
        sources = self.sources(held_out)
        scores = [score for part in parts for score in part.scores]
        if sources.model and not all(score.failure for score in scores):
            terms = sources.model.score([each.messages for part in parts for each in part.records])
            scores = [s.plus("model", term) for s, term in zip(scores, terms, strict=True)]
        each = iter(scores)
        groups = [
            [_scored(s, next(each), sources) if _is_whole(s) else s for s in part.group]
            for part in parts
        ]
        # --eval-reward has a scale of its own, to which the user's fixed rewards do not apply.
        if sources is not self.for_training:
            return groups
        return [[*map(self._with_fixed_reward, group)] for group in groups]

    def _with_fixed_reward(self, sample: Sample) -> Sample:
        """Applies --truncated-reward and --failure-reward."""
        truncated = self._plan.truncated_reward
        if sample.response.finish_reason == "length" and truncated is not None:
            return replace(sample, reward=truncated, failure=None, overran=True)
        return sample.with_failure_reward(self._plan.failure_reward)

    @cached_property
    def _records(self) -> RewardRecords:
        return RewardRecords(self._chat, self._plan.tool_parser, self._plan.whole_turn)

    def note(self, groups: Sequence[list[Sample]]) -> None:
        """Counts `groups` for `check_mostly_scored`, and warns of their failures."""
        self._latest += groups
        while len(self._latest) > max(len(groups), _RECENT_GROUPS):
            self._latest.popleft()
        self.warn(groups)

    def warn(self, groups: Sequence[list[Sample]]) -> None:
        for sample in (sample for group in groups for sample in group):
            if failure := sample.failure:
                kind = failure.cause, failure.error_type
                if kind not in self._reported and len(self._reported) < _MOST_WARNINGS:
                    fate = "is left out" if sample.is_left_out else "gets --failure-reward"
                    self._notice(
                        f"Warning: a sample of {sample.example.place} {fate}. {failure.detail}"
                    )
                self._reported.add(kind)

    def check_mostly_scored(self, at_end: bool = False) -> None:
        """Raises if most of the recent samples have no score. A few groups say little, so the
        check waits for more unless the run is `at_end`."""
        samples = [sample for group in self._latest for sample in group]
        failed = [
            (sample.example.place, sample.failure)
            for sample in samples
            if sample.failure and sample.is_left_out
        ]
        if 2 * len(failed) > len(samples) and (at_end or 2 * len(self._latest) >= _RECENT_GROUPS):
            usual = Counter(failure.cause for _, failure in failed).most_common(1)[0][0]
            place, failure = next(each for each in reversed(failed) if each[1].cause == usual)
            raise ArenoError(
                f"{len(failed)} of the last {len(samples)} samples got no reward. A wrong answer "
                f"should get a low number, from the reward or as --failure-reward. "
                f"On {place}: {failure.detail}"
            )


def _is_whole(sample: Sample) -> bool:
    return not (sample.failure or sample.overran)


def _scored(sample: Sample, score: Score, sources: RewardSources) -> Sample:
    for name, term in sample.rewards.items() if sources.from_source else ():
        score = score.plus(name, Scored(term))
    failure, each_turn = score.failure, sample.turn_rewards if sources.from_source else ()
    parts = (*score.terms.values(), *each_turn, *([score.total] if score.terms else []))
    if not failure and (absurd := [part for part in parts if not abs(part) < MAX_SCORE]):
        detail = f"It scored {absurd[0]:g}. A score must be within ±{MAX_SCORE:g}: scale it."
        failure = Failure("no score", detail, "ScoreOutOfRange")
    if sources and not (failure or math.isfinite(score.total)):
        failure = Failure(
            "no score",
            "No reward gave a finite number"
            + (", and the agent returned none." if sources.from_source else "."),
        )
    return replace(
        sample,
        reward=math.nan if failure else score.total,
        rewards={name: term for name, term in score.terms.items() if abs(term) < MAX_SCORE},
        reward_details=score.details,
        reward_weights=score.weights,
        failure=failure,
        turn_rewards=each_turn,
    )
