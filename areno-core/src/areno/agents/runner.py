"""Plays episodes against the engine, a bounded number at a time, and ends those that overstay."""

import itertools
import queue
import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from areno.agents.episode import Episode, Proxy, Turn
from areno.agents.function import Job
from areno.agents.hosts import Processes, Threads
from areno.agents.transcript import claimed
from areno.agents.types import AgentBatch, AgentContext
from areno.engine.service import Service
from areno.errors import ArenoError
from areno.rewards.calling import Failure
from areno.sequences import SamplingParams


@dataclass(frozen=True)
class Outcome:
    turns: Sequence[Turn]
    rewards: float | list[float] | None = None  # the agent's own: in all, or for each turn
    truncated: bool = False
    failure: Failure | None = None


@dataclass(frozen=True)
class Limits:
    episodes: int
    turns: int
    seconds: float


# Called with a prompt's index, a sample's index, and how that episode ended.
Ended = Callable[[int, int, Outcome], None]


class Runner:
    def __init__(self, target: str, in_process: bool, limits: Limits) -> None:
        self._limits = limits
        self._reports: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._service: Service | None = None
        self._host = (Threads if in_process else Processes)(target, self._report)

    @property
    def takes_batch(self) -> bool:
        return self._host.takes_batch

    def close(self) -> None:
        self._host.close()

    def play(
        self,
        batch: AgentBatch,
        params: SamplingParams,
        service: Service,
        proxy: Proxy,
        ended: Ended,
    ) -> None:
        """The engine runs on this thread until every episode has ended."""
        places = [(item.prompt_index, item.sample_index) for item in batch.iter_samples()]
        waiting: deque[tuple[int, int] | None] = deque([None] if self.takes_batch else places)
        running: dict[int, tuple[tuple[int, int] | None, Episode, str]] = {}

        def begin(place: tuple[int, int] | None) -> None:
            seed = random.Random(f"{params.seed} {place}").getrandbits(64)
            episode = Episode(
                params.model_copy(update={"seed": seed}), self._limits.turns, place is None
            )
            context = AgentContext(proxy.base_url, proxy.admit(episode), self._limits.episodes)
            running[number := next(self._numbers)] = place, episode, context.api_key
            self._host.start(
                number, Job(batch if place is None else batch.records[place[0]], context, seed)
            )

        def finish(number: int, result: Any) -> None:
            place, episode, key = running.pop(number)
            proxy.dismiss(key)
            if place is not None:
                ended(*place, _outcome(episode, result))
                return
            owned = {} if isinstance(result, Failure) else claimed(episode.turns, result)
            fault = result if isinstance(result, Failure) else _NO_TURNS
            for each in places:
                ended(*each, Outcome(owned[each]) if each in owned else Outcome([], failure=fault))

        def all_ended() -> bool:
            while not self._reports.empty():
                number, result = self._reports.get()
                if isinstance(result, ArenoError):
                    raise result
                if number in running:
                    finish(number, result)
            for number, (_, episode, _) in list(running.items()) if self._host.can_kill else ():
                looping = episode.overran == "turns" and not episode.is_shared
                if looping or episode.own_seconds > self._limits.seconds:
                    self._host.stop(number)
                    limit = f"{self._limits.seconds:g} s of its own (--agent-timeout-s)"
                    finish(number, Failure("agent timeout", f"The agent took more than {limit}."))
            while waiting and len(running) < self._limits.episodes:
                begin(waiting.popleft())
            return not running

        self._service = service
        try:
            service.run(until=all_ended)
        finally:
            self._service = None
            for number, (_, _, key) in running.items():
                self._host.stop(number)
                proxy.dismiss(key)

    def _report(self, number: int, result: Any) -> None:
        self._reports.put((number, result))
        if service := self._service:
            service.wake()


_NO_TURNS = Failure("agent error", "The agent got no reply from the model. Does it use its client?")


def _outcome(episode: Episode, result: Any) -> Outcome:
    turns = list(episode.turns)
    if episode.overran and turns:
        return Outcome(turns, truncated=True)
    if isinstance(result, Failure) or not turns:
        return Outcome(turns, failure=result if isinstance(result, Failure) else _NO_TURNS)
    if isinstance(result, list) and len(result) != len(turns):
        detail = f"The agent returned {len(result)} rewards for {len(turns)} turns."
        return Outcome(turns, failure=Failure("agent error", detail))
    return Outcome(turns, result)
