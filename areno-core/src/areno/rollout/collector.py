"""The rollout collector asks the sample source for samples, and has each group scored."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache

from areno.base.errors import ArenoError
from areno.batch.sequences import RolloutSequence, SamplingParams
from areno.data.examples import Example
from areno.engine.rollouts import full_collections_deferred
from areno.rewards.record import RewardRecord
from areno.rewards.scorer import Pending
from areno.rollout.reward_manager import RewardManager
from areno.rollout.samples import Sample
from areno.rollout.source import SampleRequest, SampleSource
from areno.settings.rollout_plan import RolloutPlan
from areno.trainer.driver import Driver

MADE_UP_ANSWER = "The answer is 1."


@dataclass(eq=False)
class RolloutBatch:
    """Examples that are being sampled. Each group is scored as soon as it has finished."""

    size: int
    held_out: bool
    cancel: Callable[[], None] = field(init=False)
    scoring: dict[int, Pending[list[Sample]]] = field(default_factory=dict)  # by group
    dropped: int = 0

    @property
    def groups(self) -> list["GroupInFlight"]:
        return [GroupInFlight(self, index) for index in range(self.size)]


@dataclass(frozen=True)
class GroupInFlight:
    batch: RolloutBatch
    index: int

    @property
    def is_finished(self) -> bool:
        """Returns whether the group has been sampled and its reward functions have returned."""
        return self.index in self.batch.scoring and self.batch.scoring[self.index].is_ready


class RolloutCollector:
    def __init__(
        self, plan: RolloutPlan, driver: Driver, source: SampleSource, rewards: RewardManager
    ) -> None:
        self.plan, self.source, self.rewards, self.chat = plan, source, rewards, source.context.chat
        self.metadata: dict[str, int] = {}  # added to every reward record
        self._driver = driver

    def begin(
        self,
        examples: Sequence[Example],
        n_samples: int,
        params: SamplingParams,
        held_out: bool = False,
    ) -> RolloutBatch:
        batch = RolloutBatch(len(examples), held_out)

        def deliver(index: int, group: list[Sample]) -> None:
            for sample in group:
                if sample.trajectory is None:
                    self._driver.note_rollouts(sample.example.prompt_tokens, [sample.response])
                for turn in sample.turns:
                    self._driver.note_rollouts(turn.prompt_tokens, [turn.response])
            metadata = {"prompt_index": index, **self.metadata}
            batch.scoring[index] = self.rewards.start(group, metadata, held_out)

        is_trained = self._driver.config.trains and not held_out
        request = SampleRequest([*examples], n_samples, params, is_trained, deliver)
        batch.cancel = self.source.generate(request)
        return batch

    def advance(self) -> None:
        """Runs one engine step for the batches in flight, and starts scoring finished groups."""
        self._driver.service.step()
        self.source.poll()

    @property
    def is_idle(self) -> bool:
        return not self._driver.engine.busy

    def advance_until(self, is_done: Callable[[], bool]) -> None:
        with full_collections_deferred():
            self.source.poll()
            while not is_done():
                self.advance()

    def finish(self, batch: RolloutBatch, first_group: int = 0) -> list[Sample]:
        engine, groups = self._driver.engine, batch.groups
        engine.keeps_activations = not batch.held_out
        try:
            with self.dropping(lambda: groups):
                self.advance_until(lambda: all(group.is_finished for group in groups))
        finally:
            engine.keeps_activations = True
        if batch.held_out and self._driver.memory.kept_tokens and not engine.busy:
            engine.drop_cache()  # or the next rollout would share prefixes that were not kept
        return self.scored(groups, first_group)

    def scored(self, finished: Sequence[GroupInFlight], first_group: int = 0) -> list[Sample]:
        """Returns the groups' scored samples. The groups are numbered in this order."""
        groups = [each.batch.scoring[each.index].result() for each in finished]
        held_out = any(each.batch.held_out for each in finished)
        # An evaluation that goes unscored decides nothing, so it cannot stop the run either.
        (self.rewards.warn if held_out else self.rewards.note)(groups)
        # Running into a limit must never score above finishing, whatever the rewards' scale.
        cut = self.plan.truncated_reward
        if cut is None:
            cut = min([0.0, *(each.reward for group in groups for each in group if each.scored)])
        is_scored = bool(self.rewards.sources(held_out))
        return [
            replace(each, group=number, reward=cut if each.overran and is_scored else each.reward)
            for number, group in enumerate(groups, first_group)
            for each in group
        ]

    def drop(self, groups: Sequence[GroupInFlight]) -> None:
        """Gives up `groups`. A batch is cancelled once all of its groups have been given up."""
        for group in groups:
            group.batch.dropped += 1
            if group.batch.dropped == group.batch.size:
                group.batch.cancel()

    @contextmanager
    def dropping(self, groups: Callable[[], Sequence[GroupInFlight]]) -> Iterator[None]:
        try:
            yield
        finally:
            self.drop(groups())

    def try_reward(
        self, examples: Sequence[Example], n_samples: int, held_out: bool = False
    ) -> None:
        """Scores a made-up answer, so that a broken reward is found before the model loads."""
        if (scorer := self.rewards.sources(held_out).scorer) is None:
            return
        few = examples[:: -(-len(examples) // 3)]
        groups = [self.made_up(example, [MADE_UP_ANSWER] * n_samples) for example in few]
        scorer.choose_texts_or_chats(groups)
        if self.source.makes_prompts:  # its real samples may look nothing like these
            return
        faults = []
        for example, group in zip(few, groups, strict=True):
            score = scorer.submit(group).result()[0]
            is_covered = self.plan.failure_reward is not None
            if not score.failure or score.failure.cause == "no score" or is_covered:
                return
            faults.append(
                f"{example.place}, tried with the answer {MADE_UP_ANSWER!r}: {score.failure.detail}"
            )
        raise ArenoError(
            f"{faults[0]}\nA reward must give a number for any answer, a wrong one too."
        )

    def unreadable_answers(
        self, examples: Sequence[Example], held_out: bool = False
    ) -> list[str | None]:
        """Returns, for each example, why a reward could score no answer to it, or None."""
        scorer = self.rewards.sources(held_out).scorer
        records = cache(lambda: [self.made_up(each, [MADE_UP_ANSWER])[0] for each in examples])
        by_term = scorer.unreadable(records) if scorer else []
        return [
            next(filter(None, (each[i] for each in by_term)), None) for i in range(len(examples))
        ]

    def require_scorable(
        self, examples: Sequence[Example], n_samples: int, held_out: bool = False
    ) -> None:
        """Raises unless the rewards can score every example, where none may be skipped."""
        for example, cause in zip(
            examples, self.unreadable_answers(examples, held_out), strict=True
        ):
            if cause:
                raise ArenoError(f"{example.place}: {cause}")
        self.try_reward(examples, n_samples, held_out)

    def made_up(self, example: Example, texts: Sequence[str]) -> list[RewardRecord]:
        """Returns the records of a group whose completions are `texts`."""
        responses = (
            RolloutSequence(resp_tokens=tokens, resp_logprobs=[0] * len(tokens), text=text)
            for text, tokens in zip(texts, map(self.chat.encode, texts), strict=True)
        )
        return self.rewards.records([Sample(example, 0, each) for each in responses], self.metadata)
