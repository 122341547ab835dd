"""Turns the buffer's episodes into scored groups, and sets aside those that cannot be trained."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby

from areno.internal import ColumnMapper, PartlyScored, user_traceback
from areno.plugin import ArenoError, Chat, Example, Failure, Sample, SourceContext, TrainSequence
from areno_serve.agents.episode import EpisodeResult, as_row
from areno_serve.agents.source import as_sample, too_long
from areno_serve.online.buffer import Buffer
from areno_serve.online.journal import EndedEpisode, Journal
from areno_serve.online.outage import Attempt, Outage
from areno_serve.online.settings import OnlineSettings

Scored = list[tuple[EndedEpisode, Sample]]

_THREADS = 32


@dataclass(frozen=True)
class _Unfit:
    cause: str
    detail: str


@dataclass(frozen=True)
class _Opened:
    """An attempt that has been read and given to the reward functions."""

    episodes: list[Sample | _Unfit]
    runs: list[PartlyScored | list[Sample]]  # the fit ones, by row. A list has failed already


class Scoring:
    """Call this on the run's thread. Files are read and reward functions awaited on threads of its
    own. A reward model takes the cache's memory, so it scores a whole step's episodes at once."""

    def __init__(
        self, config: OnlineSettings, run: SourceContext, buffer: Buffer, journal: Journal
    ) -> None:
        self.outage = Outage(max(2, config.batch_size))
        self._config, self._run, self._buffer, self._journal = config, run, buffer, journal
        self._rewards = run.reward_manager
        self._threads = ThreadPoolExecutor(_THREADS, "score")
        self._running: dict[Attempt, Future[_Opened]] = {}
        self._scored: list[Scored] = []
        self._has_failed = False

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def batch(self, step: int) -> list[Scored]:
        """Returns a step's groups once they are scored. Until then, it moves the work on."""
        first_tries = (future for each, future in self._running.items() if not each.is_retry)
        is_busy = bool(self._rewards.for_training.model) and not all(map(Future.done, first_tries))
        done = {}
        for attempt, future in [*self._running.items()]:
            # First tries are taken in their order. No step waits for a retry.
            if future.done() and (attempt.is_retry or not is_busy):
                done[attempt] = self._running.pop(attempt).result()
            else:
                is_busy |= not attempt.is_retry
        runs = [run for opened in done.values() for run in opened.runs]
        scored = iter(self._finish(runs))
        for attempt, opened in done.items():
            results = [next(scored) if isinstance(e, Sample) else e for e in opened.episodes]
            self._take_in(attempt, results)
        wanted = self._config.batch_size - sum(map(len, self._scored))
        if wanted > 0:
            self._start(wanted, step, is_busy)
        if wanted > 0 or is_busy:
            return []
        groups: list[Scored] = []
        while sum(map(len, groups)) < self._config.batch_size:
            groups.append(self._scored.pop(0))
        return groups

    def _start(self, wanted: int, step: int, is_busy: bool) -> None:
        retried = sum(len(each.episodes) for each in self._running if each.strikes)
        attempts = self.outage.due(wanted - retried)
        oldest = step - self._config.max_staleness
        # In an outage, any new episode may be the one that shows that the reward works.
        for group in (
            [] if is_busy else self._buffer.groups(1 if self.outage.is_on else wanted, oldest)
        ):
            fresh = []
            for episode in group:
                # One that a resume found may have waited for the reward, so it is excused.
                if episode.turns and episode.step < oldest:
                    self._buffer.settle(episode)
                    self._buffer.left_out.add("too_stale")
                else:
                    fresh.append(episode)
            if fresh:
                attempts.append(Attempt(fresh))
        for attempt in attempts:
            self._running[attempt] = self._threads.submit(self._score, attempt.episodes, step)
            self._running[attempt].add_done_callback(self._run.engine.wake)

    def _take_in(self, attempt: Attempt, results: list[Sample | _Unfit]) -> None:
        kept, failed, was_on = [], [], self.outage.is_on
        for episode, result in zip(attempt.episodes, results, strict=True):
            if isinstance(result, _Unfit):
                self._leave_out(episode, result.cause, result.detail)
            elif not (result.failure and result.is_left_out):
                kept.append((episode, result))
            elif _is_an_answer(result.failure):
                self._leave_out(episode, "bad_score", result.failure.detail)
            else:
                failed.append(episode)
                attempt.detail = result.failure.detail
        if kept:
            self._scored.append(kept)
        if attempt.is_set_aside:
            self._buffer.set_aside -= len(attempt.episodes) - len(failed)
        for poisoned in self.outage.report(attempt, failed, len(kept)):
            self._buffer.set_aside += len(poisoned.episodes)
            poisoned.episodes = [replace(e, turns=[]) for e in poisoned.episodes]  # on the disk
            for place in (f"the session {episode.session_id}" for episode in poisoned.episodes):
                self._buffer.left_out.add("reward_failed", place, poisoned.detail)
        say = self._run.say
        if self.outage.is_on and not was_on:
            say(f"Warning: the reward is down, so episodes wait for it. {attempt.detail}")
        elif was_on and not self.outage.is_on:
            say("The reward works again.")
        elif failed and not self._has_failed:
            say(f"Warning: an episode waits to be scored again. {attempt.detail}")
        self._has_failed |= bool(failed)

    def _leave_out(self, episode: EndedEpisode, cause: str, detail: str) -> None:
        self._buffer.settle(episode)
        self._buffer.left_out.add(cause, f"the session {episode.session_id}", detail)

    def _score(self, group: list[EndedEpisode], step: int) -> _Opened:
        """A reward may take a whole group, but it gets together only the episodes of one row."""
        opened = [*map(self._open, group)]
        fit = (each for each in opened if isinstance(each, Sample))
        runs = ([*alike] for _, alike in groupby(fit, lambda sample: sample.row))
        return _Opened(opened, [self._score_alike(run, step) for run in runs])

    def _open(self, episode: EndedEpisode) -> Sample | _Unfit:
        try:
            whole = episode if episode.turns else self._journal.read(episode.number)
            if failure := too_long(whole.turns, self._run):
                return _Unfit("too_long", failure.detail)
            if not episode.turns:
                _check(whole, row := as_row(whole.turns))
                self._run.check_row(row)
            return _sample(whole, self._config.answer_key, self._run.chat)
        except Exception as error:  # damage can take any form
            return _Unfit(
                "damaged", f"{self._journal.path(episode.number)}: {type(error).__name__}"
            )

    def _score_alike(self, samples: list[Sample], step: int) -> PartlyScored | list[Sample]:
        metadata = {"steps_done": step, "total_steps": self._config.max_steps or 0}
        try:
            return self._rewards.start_functions(samples, metadata).result()
        except Exception as error:  # no episode may end the run
            return self._failed(samples, error)

    def _finish(self, runs: list[PartlyScored | list[Sample]]) -> list[Sample]:
        """Adds the reward model's scores. A batch that fails is tried again, a run at a time."""
        parts = [run for run in runs if isinstance(run, PartlyScored)]
        try:
            groups = iter(self._rewards.finish(parts))
        except Exception as error:  # no episode may end the run
            if len(parts) > 1:
                groups = (self._finish([part]) for part in parts)
            else:
                groups = iter([self._failed(parts[0].group, error)])
        return [each for run in runs for each in (run if isinstance(run, list) else next(groups))]

    def _failed(self, samples: Sequence[Sample], error: Exception) -> list[Sample]:
        failure = Failure("error", user_traceback(error, __file__), type(error).__name__)
        reward = self._config.rollout_plan().failure_reward
        return [replace(each, failure=failure).with_failure_reward(reward) for each in samples]


def _is_an_answer(failure: Failure) -> bool:
    """A number, however absurd, is an answer. None is what many judges give when they are down."""
    return failure.cause == "no score" and not failure.detail.endswith("It gave None.")


def _check(episode: EndedEpisode, row: TrainSequence) -> None:
    has_each_reward = episode.rewards is None or len(episode.rewards) == len(episode.turns)
    if not (has_each_reward and all(map(math.isfinite, row.logprobs))):
        raise ValueError("Its numbers do not fit its turns.")


def _sample(episode: EndedEpisode, answer_key: str | None, chat: Chat) -> Sample:
    turns = episode.turns
    row = {"prompt": turns[0].messages, "task_id": episode.task_id} | episode.row
    if answer_key:
        with suppress(ArenoError):  # the flag may be meant for the held-out rows alone
            row["answer"] = ColumnMapper({"answer": answer_key})(episode.row)["answer"]
    prompt = [TrainSequence(tokens=turns[0].prompt_tokens)]
    place = f"the session {episode.session_id}"
    example = Example(row, episode.number, place, prompt, session=episode.session_id)
    return as_sample(example, EpisodeResult(turns, episode.rewards), chat)
