"""The traffic is a run's feed: it serves the model, and scores the episodes that clients end."""

import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import groupby
from socket import socket as Socket
from statistics import fmean, pstdev
from typing import Any

from areno.internal import (
    ColumnMapper,
    Failure,
    FedRun,
    Feed,
    RewardManager,
    RewardSettings,
    choose_parser,
    join_responses,
    record_of,
    uninterrupted,
)
from areno.plugin import ArenoError, Example, Sample, TrainSequence
from areno_serve.app import Api
from areno_serve.listener import HttpThread
from areno_serve.model import Model
from areno_serve.online.buffer import Buffer, Ledger
from areno_serve.online.journal import EndedEpisode, Journal
from areno_serve.online.left_out import LeftOut
from areno_serve.online.sessions import Sessions
from areno_serve.online.settings import OnlineSettings
from areno_serve.standalone import origins_for

Scored = list[tuple[EndedEpisode, Sample]]

_SHORTEST_BASELINE = 32  # episodes. A baseline also covers two steps at least
_EXPIRY_INTERVAL_S = 1
_SCORING_THREADS = 32


class Traffic(Feed):
    def __init__(self, config: OnlineSettings, socket: Socket) -> None:
        self._config, self._socket = config, socket
        self._scoring: deque[Future[Scored]] = deque()
        self._scored: list[Scored] = []

    @contextmanager
    def opened(self, run: FedRun, state: dict[str, Any]) -> Iterator[None]:
        config, service, notice = self._config, run.driver.service, run.display.notice
        parser = choose_parser(run.chat.template, config.tool_parser)
        name = config.served_model_name or config.ckpt
        model = Model(name, service, run.chat, parser, config.fetch_images)
        self._run, self._journal = run, Journal(run.folder, model)
        self._rewards = RewardManager(run.driver, notice)
        self._is_rewarded = isinstance(config, RewardSettings)
        window = max(_SHORTEST_BASELINE, 2 * config.batch_size)
        self._recent: deque[float] = deque(state.get("recent_rewards", ()), window)
        self._buffer = self._recovered(_ledger(state))
        needs_reward = self._is_rewarded and not run.rewards
        self._sessions = Sessions(config, model, self._buffer, self._journal, needs_reward, notice)
        self._sessions.step = state.get("step", 0)

        service.probe()
        api = Api(model, self._sessions.caller, config.max_queue, origins_for(config, self._socket))
        api.why_a_key_fails = "A session's key stops working once it has ended or expired."
        self._sessions.add_routes(application := api.application(also_without_v1=True))
        self._threads = ThreadPoolExecutor(_SCORING_THREADS, "score")
        with HttpThread(application, self._socket) as self._listener:
            run.display.say(f"Serving {name} at {self._listener.url}/v1")
            try:
                yield
            finally:
                api.draining, deadline = True, time.monotonic() + config.drain_timeout_s
                self._threads.shutdown(wait=False, cancel_futures=True)
                with suppress(Exception):  # the run has its own error to report
                    service.run(lambda: not api.in_flight or time.monotonic() > deadline)
                self._buffer.left_out.sum_up()
                if count := len(self._buffer.ledger.owed):
                    run.display.say(f"{count} ended episodes are stored, and --resume trains them.")

    def take(self) -> tuple[list[Sample], dict[str, float]]:
        size, start = self._config.batch_size, time.monotonic()
        next_expiry = start
        while (count := self._gather()) < size:
            if not self._scoring:
                overdue = self._sessions.step - self._config.max_staleness
                for group in self._buffer.groups(size - count, overdue):
                    self._scoring.append(future := self._threads.submit(self._score, group))
                    future.add_done_callback(self._run.driver.service.wake)
            if time.monotonic() > next_expiry:
                self._listener.loop.call_soon_threadsafe(self._sessions.expire)
                next_expiry += _EXPIRY_INTERVAL_S
            with uninterrupted():  # or a reply that is drained afterwards could lack a token
                self._run.driver.service.step_or_fail_requests()
        groups, self._scored = self._scored, []
        self._sessions.step += 1
        return self._samples(groups), self._metrics(groups, time.monotonic() - start)

    def state(self) -> dict[str, Any]:
        with self._buffer.lock:
            ledger = self._buffer.ledger
            owed = {"next_number": ledger.next_number, "owed": sorted(ledger.owed)}
        return owed | {"step": self._sessions.step, "recent_rewards": [*self._recent]}

    def forget(self, state: dict[str, Any]) -> None:
        self._journal.remove(_ledger(state).is_done)

    def _recovered(self, saved: Ledger) -> Buffer:
        """Returns a buffer with each stored episode that the resumed checkpoint has not trained."""
        after_all = max([saved.next_number, *(number + 1 for number in self._journal.numbers())])
        buffer = Buffer(self._config.n_samples, Ledger(after_all), LeftOut(self._run.display.say))
        for episode in self._journal.read(lambda n: not saved.is_done(n), self._run.display.say):
            buffer.ledger.owed.add(episode.number)
            buffer.add(episode)
        if count := len(buffer.ledger.owed):
            self._run.display.say(f"{count} stored episodes are still to be trained.")
        return buffer

    def _gather(self) -> int:
        """Takes in the groups that have been scored, and counts the episodes fit to train on."""
        while self._scoring and self._scoring[0].done():
            group, kept = self._scoring.popleft().result(), []
            self._rewards.note([[sample for _, sample in group]])
            for episode, sample in group:
                if self._sessions.step - episode.step > self._config.max_staleness:
                    self._buffer.settle(episode, "too_stale")
                elif sample.is_left_out:
                    self._buffer.settle(episode, "no_reward")
                else:
                    kept.append((episode, sample))
            self._scored += [kept] * bool(kept)
        return 0 if self._scoring else sum(map(len, self._scored))

    def _score(self, group: list[EndedEpisode]) -> Scored:
        """A reward may take a whole group, but it gets together only the episodes of one row."""
        sources = replace(self._run.rewards, agents_own=self._is_rewarded)
        metadata = {"prompt_index": 0, "steps_done": self._sessions.step}
        metadata["total_steps"] = self._config.max_steps or 0
        scored: list[Sample] = []
        for _, alike in groupby(
            (_sample(each, self._config.answer_key) for each in group), lambda sample: sample.row
        ):
            samples = [*alike]
            try:
                records = [
                    record_of(s.row, s.turns or (), self._run.chat, metadata | {"sample_index": i})
                    for i, s in enumerate(samples)
                ]
                scored += self._rewards.start(samples, records, sources).result()
            except (ValueError, TypeError, ArenoError) as error:  # no episode may end the run
                failure = Failure("error", f"It cannot be scored: {error}", type(error).__name__)
                scored += [replace(sample, failure=failure) for sample in samples]
        reward = getattr(self._config, "failure_reward", None)
        return [*zip(group, (each.with_failure_reward(reward) for each in scored), strict=True)]

    def _samples(self, groups: list[Scored]) -> list[Sample]:
        rewards = (sample.reward for group in groups for _, sample in group)
        self._recent += (reward for reward in rewards if not math.isnan(reward))
        baseline = (fmean(self._recent), pstdev(self._recent)) if self._recent else None
        for episode, _ in (pair for group in groups for pair in group):
            self._buffer.settle(episode)
        return [
            replace(sample, group=number, baseline=baseline)
            for number, group in enumerate(groups)
            for _, sample in group
        ]

    def _metrics(self, groups: list[Scored], seconds: float) -> dict[str, float]:
        counts = self._buffer.left_out.take()
        with self._buffer.lock:
            counts["open_sessions"] = self._buffer.open_tasks.total()
        counts |= {"episodes": sum(map(len, groups)), "waiting": self._buffer.backlog()}
        return {f"online/{name}": count for name, count in counts.items()} | {
            "time/wait_s": seconds
        }


def _ledger(state: dict[str, Any]) -> Ledger:
    return Ledger(state.get("next_number", 0), {*state.get("owed", ())})


def _sample(episode: EndedEpisode, answer_key: str | None) -> Sample:
    turns, own = episode.turns, episode.rewards
    row = {"prompt": turns[0].messages, "task_id": episode.task_id} | episode.row
    if answer_key:
        with suppress(ArenoError):  # the flag may be meant for the held-out rows alone
            row["answer"] = ColumnMapper({"answer": answer_key})(episode.row)["answer"]
    prompt = [TrainSequence(tokens=turns[0].prompt_tokens)]
    place = f"the session {episode.session_id}"
    example = Example(row, episode.number, place, prompt, session=episode.session_id)
    total = {} if own is None else {"agent": sum(own)}
    return Sample(
        example, 0, join_responses(turns), rewards=total, turns=turns, turn_rewards=own or ()
    )
