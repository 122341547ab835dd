"""A sampler rolls examples out, as single answers or an agent's episodes, and has them scored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

from areno.base.errors import ArenoError
from areno.batch.sequences import RolloutSequence, SamplingParams
from areno.chat.chat import Chat
from areno.data.examples import Example
from areno.engine.rollouts import Rollouts, full_collections_deferred
from areno.rewards.record import RewardRecord
from areno.rewards.scorer import Pending, Score
from areno.rollout.records import AnswerRecords
from areno.rollout.reward_manager import RewardManager, RewardSources
from areno.rollout.samples import Sample
from areno.settings.groups import InputSettings
from areno.trainer.driver import Driver

MADE_UP_ANSWER = "The answer is 1."


@dataclass(eq=False)
class RolloutBatch:
    """A batch holds examples being sampled. Each group is scored as soon as it has finished."""

    examples: Sequence[Example]
    sources: RewardSources
    held_out: bool
    scoring: dict[int, Pending[list[Sample]]] = field(default_factory=dict)  # by group
    dropped: int = 0

    @property
    def groups(self) -> list["GroupInFlight"]:
        return [GroupInFlight(self, index) for index in range(len(self.examples))]


@dataclass(frozen=True)
class GroupInFlight:
    batch: RolloutBatch
    index: int

    @property
    def is_finished(self) -> bool:
        """Returns whether the group has been sampled and its reward functions have returned."""
        return self.index in self.batch.scoring and self.batch.scoring[self.index].is_ready


class RolloutCollector(ABC):
    def __init__(
        self,
        config: InputSettings,
        driver: Driver,
        chat: Chat,
        sources: RewardSources,
        eval_sources: RewardSources,
        notice: Callable[[str], None],
    ) -> None:
        self.chat, self.reward_manager = chat, RewardManager(driver, notice)
        self.rewards, self.rewarded = sources, bool(sources)
        self.metadata: dict[str, int] = {}  # added to every reward record
        self._config, self._driver, self._notice = config, driver, notice
        self._truncated_reward: float | None = getattr(config, "truncated_reward", None)
        self._failure_reward: float | None = getattr(config, "failure_reward", None)
        self._sources = {False: sources, True: eval_sources or sources}  # keyed by `held_out`

    def begin(
        self,
        examples: Sequence[Example],
        n_samples: int,
        params: SamplingParams,
        held_out: bool = False,
    ) -> RolloutBatch:
        batch = RolloutBatch([*examples], self._sources[held_out], held_out)
        self._begin(batch, n_samples, params)
        return batch

    def advance(self) -> None:
        """Runs one engine step for the batches in flight, and starts scoring finished groups."""
        self._driver.service.step()
        self._collect()

    @property
    def is_idle(self) -> bool:
        return not self._driver.engine.busy

    def advance_until(self, is_done: Callable[[], bool]) -> None:
        with full_collections_deferred():
            self._collect()
            while not is_done():
                self.advance()

    def finish(self, batch: RolloutBatch) -> list[Sample]:
        engine, groups = self._driver.engine, batch.groups
        engine.keeps_activations = not batch.held_out
        try:
            with self.dropping(lambda: groups):
                self.advance_until(lambda: all(group.is_finished for group in groups))
        finally:
            engine.keeps_activations = True
        if batch.held_out and self._driver.memory.kept_tokens and not engine.busy:
            engine.drop_cache()  # or the next rollout would share prefixes that were not kept
        return self.scored(groups)

    def scored(self, finished: Sequence[GroupInFlight]) -> list[Sample]:
        """Returns the groups' scored samples, numbered in this order."""
        groups = [
            [
                self._settled(replace(sample, group=number), each.batch)
                for sample in each.batch.scoring[each.index].result()
            ]
            for number, each in enumerate(finished)
        ]
        # An evaluation that goes unscored decides nothing, so it cannot stop the run either.
        is_held_out = any(each.batch.held_out for each in finished)
        (self.reward_manager.warn if is_held_out else self.reward_manager.note)(groups)
        return [sample for group in groups for sample in group]

    def _settled(self, sample: Sample, batch: RolloutBatch) -> Sample:
        """Gives the sample the reward that the user has set for its mishap."""
        if batch.sources is not self.rewards:  # --eval-reward has a scale of its own
            return sample
        if sample.response.finish_reason == "length" and self._truncated_reward is not None:
            sample = replace(sample, reward=self._truncated_reward, failure=None, overran=True)
        return sample.with_failure_reward(self._failure_reward)

    def drop(self, groups: Sequence[GroupInFlight]) -> None:
        """Gives up `groups`. A batch is stopped once all of its groups have been given up."""
        for group in groups:
            group.batch.dropped += 1
            if group.batch.dropped == len(group.batch.examples):
                self._stop(group.batch)

    @contextmanager
    def dropping(self, groups: Callable[[], Sequence[GroupInFlight]]) -> Iterator[None]:
        try:
            yield
        finally:
            self.drop(groups())

    def try_reward(
        self, examples: Sequence[Example], n_samples: int, held_out: bool = False
    ) -> Score:
        """Tries the rewards on a made-up answer, before the model loads."""
        if scorer := self._sources[held_out].scorer:
            scorer.choose_texts_or_chats([self._made_up(e, n_samples) for e in _a_few(examples)])
        return Score()

    def unreadable_answers(
        self, examples: Sequence[Example], held_out: bool = False
    ) -> list[str | None]:
        """Returns, for each example, why a reward could score no answer to it, or None."""
        scorer = self._sources[held_out].scorer
        records = cache(lambda: [self._made_up(example, 1)[0] for example in examples])
        by_term = scorer.unreadable(records) if scorer else []
        return [
            next(filter(None, (each[i] for each in by_term)), None) for i in range(len(examples))
        ]

    @abstractmethod
    def _stop(self, batch: RolloutBatch) -> None: ...

    @abstractmethod
    def _begin(self, batch: RolloutBatch, n_samples: int, params: SamplingParams) -> None: ...

    @abstractmethod
    def _collect(self) -> None:
        """Starts scoring the groups that have ended."""

    def record_of(self, sample: Sample) -> RewardRecord:
        return self._records(sample.example, [sample.response], sample.group)[0]

    def _metadata(self, group: int, index: int) -> dict[str, int]:
        return {"prompt_index": group, "sample_index": index, **self.metadata}

    @cached_property
    def _answers(self) -> AnswerRecords:
        whole_turn = getattr(self._config, "reward_whole_turn", True)
        return AnswerRecords(self.chat, getattr(self._config, "tool_parser", None), whole_turn)

    def _records(
        self, example: Example, responses: Sequence[RolloutSequence], group: int
    ) -> list[RewardRecord]:
        return [*self._answers.of(example, responses, partial(self._metadata, group))]

    def _made_up(self, example: Example, count: int) -> list[RewardRecord]:
        tokens = self.chat.encode(MADE_UP_ANSWER)
        response = RolloutSequence(
            resp_tokens=tokens, resp_logprobs=[0] * len(tokens), text=MADE_UP_ANSWER
        )
        return self._records(example, [response] * count, 0)


def _a_few(examples: Sequence[Example]) -> Sequence[Example]:
    return examples[:: -(-len(examples) // 3)]


class AnswerCollector(RolloutCollector):
    @cached_property
    def _in_flight(self) -> dict[RolloutBatch, Rollouts]:
        return {}

    def try_reward(
        self, examples: Sequence[Example], n_samples: int, held_out: bool = False
    ) -> Score:
        """Scores a made-up answer, so that a broken reward is found before the model loads."""
        if (scorer := self._sources[held_out].scorer) is None:
            return Score()
        super().try_reward(examples, n_samples, held_out)
        faults = []
        for example in _a_few(examples):
            score = scorer.submit(self._made_up(example, n_samples)).result()[0]
            is_covered = self._failure_reward is not None
            if not score.failure or score.failure.cause == "no score" or is_covered:
                return score
            faults.append(
                f"{example.place}, tried with the answer {MADE_UP_ANSWER!r}: {score.failure.detail}"
            )
        raise ArenoError(
            f"{faults[0]}\nA reward must give a number for any answer, a wrong one too."
        )

    def _stop(self, batch: RolloutBatch) -> None:
        self._in_flight.pop(batch).close()

    def _begin(self, batch: RolloutBatch, n_samples: int, params: SamplingParams) -> None:
        prompts = [example.prompt_tokens for example in batch.examples]
        self._in_flight[batch] = Rollouts(self._driver.service, prompts, n_samples, params)

    def _collect(self) -> None:
        for batch, rollouts in self._in_flight.items():
            for group, responses in rollouts.ended():
                example = batch.examples[group]
                self._driver.note_rollouts(example.prompt_tokens, responses)
                samples = [Sample(example, group, each) for each in responses]
                records = self._records(example, responses, group)
                batch.scoring[group] = self.reward_manager.start(samples, records, batch.sources)
