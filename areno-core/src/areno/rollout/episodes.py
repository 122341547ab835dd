"""This module samples episodes by running an agent."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from areno.agents.episode import AgentRunner, EpisodeResult, Turn, join_responses
from areno.agents.transcript import record_of
from areno.agents.types import AgentBatch
from areno.batch.sequences import SamplingParams
from areno.batch.tokens import shared_length
from areno.data.examples import Example
from areno.data.image_columns import with_data_urls
from areno.plugins.registry import installed
from areno.rewards.calling import Failure
from areno.rewards.scorer import Pending
from areno.rollout.collector import GroupInFlight, RolloutBatch, RolloutCollector
from areno.rollout.reward_manager import RewardSources
from areno.rollout.samples import Sample
from areno.settings.groups import SamplingSettings
from areno.trainer.driver import Driver


def too_long(turns: Sequence[Turn], driver: Driver) -> Failure | None:
    """An episode is one row, so all of it must fit one pass. A shared prefix counts once."""
    size, own = 0, {*map(id, turns)}
    for last, turn in zip([None, *turns], turns, strict=False):
        size += len(turn.new_tokens) + len(turn.response.resp_tokens)
        if id(turn.parent) not in own:  # under `run_agent`, another sample's turn may hold the rest
            known = last.prompt_tokens + last.response.resp_tokens if last else []
            size += turn.shared_tokens - shared_length(known, turn.prompt_tokens)
    in_memory = max(driver.memory.longest_row, driver.memory.limits.max_tokens)
    context = driver.local.model.config.context_len
    limit, name = min((in_memory, "the memory"), (context, "the model's context"))
    detail = f"It has {size:,} tokens in all, and {name} holds {limit:,}."
    return Failure("agent error", detail, "EpisodeTooLong") if size > limit else None


class EpisodeCollector(RolloutCollector):
    def __init__(self, config: SamplingSettings, *arguments: Any) -> None:
        super().__init__(config, *arguments)
        self._cancels: dict[RolloutBatch, Callable[[], None]] = {}
        new_runner = installed().load("proxies", "runner")
        self.runner: AgentRunner = new_runner(config, self.chat, self._notice)

    def scored(self, finished: Sequence[GroupInFlight]) -> list[Sample]:
        samples = super().scored(finished)
        # Running into a limit must never score above finishing, whatever the rewards' scale.
        lowest = min([0.0, *(sample.reward for sample in samples if sample.scored)])
        cut = lowest if self._truncated_reward is None else self._truncated_reward
        return [
            replace(s, reward=cut) if s.overran and finished[0].batch.sources else s
            for s in samples
        ]

    def _stop(self, batch: RolloutBatch) -> None:
        self._cancels.pop(batch)()

    def _collect(self) -> None:
        self.runner.poll()

    def _begin(self, batch: RolloutBatch, n_samples: int, params: SamplingParams) -> None:
        outcomes: dict[int, dict[int, EpisodeResult]] = defaultdict(dict)

        def ended(group: int, index: int, outcome: EpisodeResult) -> None:
            is_trained = self._driver.config.trains and not batch.held_out
            if is_trained and (failure := too_long(outcome.turns, self._driver)):
                outcome = EpisodeResult([], failure=failure)  # with no turn, no reward trains it
            outcomes[group][index] = outcome
            if len(outcomes[group]) == n_samples:
                in_order = [outcomes[group][index] for index in range(n_samples)]
                batch.scoring[group] = self._score(
                    batch.examples[group], group, in_order, batch.sources
                )

        rows = [
            with_data_urls(e.row, e.image_folder) if e.image_folder else e.row
            for e in batch.examples
        ]
        tokens = [example.prompt_tokens for example in batch.examples]
        items = AgentBatch(rows, [row.get("prompt") for row in rows], tokens, n_samples)
        self._cancels[batch] = self.runner.begin(self._driver.service, items, params, ended)

    def _score(
        self,
        example: Example,
        group: int,
        outcomes: Sequence[EpisodeResult],
        sources: RewardSources,
    ) -> Pending[list[Sample]]:
        for turn in (turn for outcome in outcomes for turn in outcome.turns):
            self._driver.note_rollouts(turn.prompt_tokens, [turn.response])
        samples = [_sample(example, group, outcome) for outcome in outcomes]
        whole = [i for i, each in enumerate(outcomes) if not (each.failure or each.truncated)]
        records = [
            record_of(example.row, outcomes[i].turns, self.chat, self._metadata(group, i))
            for i in whole
        ]
        pending = self.reward_manager.start([samples[index] for index in whole], records, sources)

        def finish() -> list[Sample]:
            for index, scored in zip(whole, pending.result(), strict=True):
                samples[index] = scored
            return samples

        return Pending(finish, pending.calls)


def _sample(example: Example, group: int, outcome: EpisodeResult) -> Sample:
    response, own = join_responses(outcome.turns), outcome.rewards
    if outcome.truncated:
        response.finish_reason = "length"
    each = own if isinstance(own, list) else ()
    total = {} if own is None else {"agent": sum(own) if isinstance(own, list) else own}
    return Sample(
        example,
        group,
        response,
        rewards=total,
        failure=outcome.failure,
        turns=outcome.turns,
        turn_rewards=each,
        overran=outcome.truncated,
    )
