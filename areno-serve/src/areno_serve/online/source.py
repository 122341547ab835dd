"""The sample source of `areno online`: it serves the model, and scores its clients' episodes."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from areno.internal import MAX_SCORE, uninterrupted
from areno.plugin import ArenoError, Sample, SampleSource, SourceContext
from areno_serve.http.app import Api
from areno_serve.http.listener import HttpThread
from areno_serve.http.model import Model
from areno_serve.online.buffer import Buffer, Ledger
from areno_serve.online.journal import Journal
from areno_serve.online.left_out import LeftOut
from areno_serve.online.scoring import Scored, Scoring
from areno_serve.online.sessions import Sessions
from areno_serve.online.settings import OnlineSettings
from areno_serve.standalone import bind_for, origins_for

_SHORTEST_BASELINE = 32  # episodes. A baseline also covers two steps at least
_EXPIRY_INTERVAL_S = 1


class OnlineSource(SampleSource):
    reads_dataset, gives_rewards = False, True

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        if not isinstance(context.config, OnlineSettings):
            raise ArenoError("To learn from clients, run `areno online`.")
        self._config = context.config
        self._socket = bind_for(self._config)  # a port that is taken should fail before loading

    def close(self) -> None:
        self._socket.close()

    @contextmanager
    def opened(self, folder: Path, state: dict[str, Any]) -> Iterator[None]:
        config, run = self._config, self.context
        service, parser = run.engine, run.chat.tool_parser(config.tool_parser)
        name = config.served_model_name or config.ckpt
        model = Model(
            name, service, run.chat, parser, config.fetch_images, max_body_mb=config.max_body_mb
        )
        self._journal = Journal(folder, model)
        self._recent: deque[float] = deque(maxlen=max(_SHORTEST_BASELINE, 2 * config.batch_size))
        self._remember(state.get("recent_rewards", ()))
        self._buffer = buffer = self._recovered(_ledger(state))
        self._scoring = Scoring(config, run, buffer, self._journal)
        outage = self._scoring.outage
        self._sessions = Sessions(config, run, model, buffer, self._journal, outage)
        self._sessions.step = state.get("step", 0)

        service.probe()
        api = Api(model, self._sessions.caller, config.max_queue, origins_for(config, self._socket))
        api.why_a_key_fails = "A session's key stops working once it has ended or expired."
        api.trouble = lambda: "reward failing" if outage.is_on else None
        self._sessions.add_routes(application := api.application(also_without_v1=True))
        with HttpThread(application, self._socket) as self._listener:
            run.say(f"Serving {name} at {self._listener.url}/v1")
            try:
                yield
            finally:
                api.draining, deadline = True, time.monotonic() + config.drain_timeout_s
                self._scoring.close()
                with suppress(Exception):  # the run has its own error to report
                    service.run(lambda: not api.in_flight or time.monotonic() > deadline)
                self._buffer.left_out.sum_up()
                if count := len(self._buffer.ledger.owed):
                    run.say(f"{count} ended episodes are stored, and --resume trains them.")

    def take(self) -> tuple[list[Sample], dict[str, float]]:
        start = next_expiry = time.monotonic()
        while not (groups := self._scoring.batch(self._sessions.step)):
            if time.monotonic() > next_expiry:
                self._listener.loop.call_soon_threadsafe(self._sessions.expire)
                next_expiry += _EXPIRY_INTERVAL_S
            with uninterrupted():  # or a reply that is drained afterwards could lack a token
                self.context.engine.step_or_fail_requests()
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
        """Returns a buffer with each stored episode that the resumed checkpoint has not trained.
        Each stays in its file until it is scored."""
        numbers, say = self._journal.numbers(), self.context.say
        after_all = max([saved.next_number, *(number + 1 for number in numbers)])
        buffer = Buffer(self._config.n_samples, Ledger(after_all), LeftOut(say))
        for number in (number for number in numbers if not saved.is_done(number)):
            try:
                episode = self._journal.card(number)
            except Exception as error:  # damage can take any form
                buffer.left_out.add(
                    "damaged", str(self._journal.path(number)), type(error).__name__
                )
                continue
            buffer.ledger.owed.add(number)
            buffer.add(episode)
        if count := len(buffer.ledger.owed):
            say(f"{count} stored episodes are still to be trained.")
        return buffer

    def _remember(self, rewards: Iterable[float]) -> None:
        self._recent += (reward for reward in rewards if abs(reward) < MAX_SCORE)

    def _samples(self, groups: list[Scored]) -> list[Sample]:
        self._remember(sample.reward for group in groups for _, sample in group)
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
