"""Holds the episodes that the reward failed on, and tells an outage from a poisoned episode.

A failure says nothing about an episode until the reward has scored another one after it. That is a
strike. So an outage of any length costs an episode one strike, and a poisoned one collects them.
A reward may also score some episodes without the judge that is down. So an episode that has had its
last strike is set aside and not dropped, and all of those return once one of them is scored.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from areno_serve.online.journal import EndedEpisode

MAX_STRIKES = 5
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.125, 30.0
_PAUSE_FOR_SET_ASIDE_S = 5.0


@dataclass(eq=False)
class Attempt:
    """Episodes of one group that are to be scored together."""

    episodes: list[EndedEpisode]
    is_retry: bool = False
    strikes: int = 0
    due: float = 0
    detail: str = ""  # of the latest failure

    @property
    def is_set_aside(self) -> bool:
        return self.strikes >= MAX_STRIKES


class Outage:
    """The run's thread drives this. The server's uses `stalled`, `is_on` and `admits_one`."""

    def __init__(self, least_episodes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._least, self._clock = least_episodes, clock
        self._stalled: deque[Attempt] = deque()  # nothing has been scored since these failed
        self._released: list[Attempt] = []
        self._set_aside: deque[Attempt] = deque()
        self._next_of_those = 0.0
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
        if self._set_aside and self._next_of_those <= now:
            self._next_of_those = now + _PAUSE_FOR_SET_ASIDE_S
            chosen.append(self._set_aside.popleft())
        return chosen

    def report(self, attempt: Attempt, failed: list[EndedEpisode], scored: int) -> list[Attempt]:
        """Takes an attempt's result, and returns the attempts that have had their last strike."""
        if attempt is self._probe:
            self._probe, self.pause_s = None, min(2 * self.pause_s, _LONGEST_PAUSE_S)
            self._next_probe = self._clock() + self.pause_s
            self._door.set()
        if attempt.is_set_aside and scored:
            self._released += self._set_aside
            self._set_aside.clear()
        if failed:
            attempt.episodes, attempt.is_retry = failed, True
            (self._set_aside if attempt.is_set_aside else self._stalled).append(attempt)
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
        self._released += [each for each in struck if not each.is_set_aside]
        self._set_aside += (poisoned := [each for each in struck if each.is_set_aside])
        return poisoned
