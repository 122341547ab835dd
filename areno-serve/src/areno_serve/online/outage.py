"""Holds the episodes that the reward failed on, and tells an outage from a poisoned episode.

A failure says nothing about an episode until the reward has scored another one after it. That is a
strike. So an outage of any length costs an episode one strike, and a poisoned one collects them.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from areno_serve.online.journal import EndedEpisode

MAX_STRIKES = 5
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.125, 30.0


@dataclass(eq=False)
class Attempt:
    """Episodes of one group that are to be scored together."""

    episodes: list[EndedEpisode]
    is_retry: bool = False
    strikes: int = 0
    due: float = 0
    detail: str = ""  # of the latest failure


class Outage:
    """The run's thread drives this. The server's uses `stalled`, `is_on` and `admits_one`."""

    def __init__(self, least_episodes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._least, self._clock = least_episodes, clock
        self._stalled: deque[Attempt] = deque()  # nothing has been scored since these failed
        self._released: list[Attempt] = []
        self._probe: Attempt | None = None  # the stalled attempt that is being tried again
        self._next_probe, self.pause_s = 0.0, _FIRST_PAUSE_S
        self._door = threading.Event()
        self.stalled = 0  # episodes, with the probe's

    @property
    def is_on(self) -> bool:
        return self.stalled >= self._least

    def admits_one(self) -> bool:
        """Lets a session in after each failed probe, as all that wait may be poisoned."""
        is_open = self._door.is_set()
        self._door.clear()
        return is_open

    def due(self, wanted: int) -> list[Attempt]:
        """Hands out attempts whose pause is over, until they have `wanted` episodes."""
        now, chosen = self._clock(), []
        for attempt in self._released:
            if wanted > 0 and attempt.due <= now:
                chosen.append(attempt)
                wanted -= len(attempt.episodes)
        self._released = [each for each in self._released if each not in chosen]
        if self._stalled and not self._probe and self._next_probe <= now:
            self._probe = self._stalled.popleft()
            chosen.append(self._probe)
        return chosen

    def report(self, attempt: Attempt, failed: list[EndedEpisode], scored: int) -> list[Attempt]:
        """Takes an attempt's result, and returns the attempts that have had their last strike."""
        if attempt is self._probe:
            self._probe, self.pause_s = None, min(2 * self.pause_s, _LONGEST_PAUSE_S)
            self._next_probe = self._clock() + self.pause_s
            self._door.set()
        if failed:
            attempt.episodes, attempt.is_retry = failed, True
            self._stalled.append(attempt)
        poisoned = self._strike() if scored else []
        waiting = [*self._stalled, *filter(None, [self._probe])]
        self.stalled = sum(len(each.episodes) for each in waiting)
        return poisoned

    def _strike(self) -> list[Attempt]:
        struck, now = [*self._stalled], self._clock()
        self._stalled.clear()
        self._door.clear()
        self.pause_s, self._next_probe = _FIRST_PAUSE_S, now + _FIRST_PAUSE_S
        for attempt in struck:
            attempt.due = now + _FIRST_PAUSE_S * 2**attempt.strikes
            attempt.strikes += 1
        self._released += [each for each in struck if each.strikes < MAX_STRIKES]
        return [each for each in struck if each.strikes >= MAX_STRIKES]
