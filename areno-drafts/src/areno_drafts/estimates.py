"""What a draft is worth, as measured so far: how often guesses hold, and what more rows cost."""

import math
from collections import deque
from statistics import median_low

from areno.internal import bucket

_BINS, _MEMORY, _PRIOR_WEIGHT = 20, 0.98, 3
_RIDGE_ROWS = 16  # before any measurement, this many rows cost as much as reading the weights
_TIMINGS, _DOUBT_EVERY = 7, 256


class HitRate:
    """The share of recent guesses that were right."""

    def __init__(self, prior: float) -> None:
        self._hits, self._trials = _PRIOR_WEIGHT * prior, float(_PRIOR_WEIGHT)

    @property
    def value(self) -> float:
        return self._hits / self._trials

    def note(self, is_hit: bool) -> None:
        self._hits, self._trials = _MEMORY * self._hits + is_hit, _MEMORY * self._trials + 1


class Calibration:
    """Turns a drafter's confidence into the rate at which guesses like it have held."""

    def __init__(self) -> None:
        self._rates = [HitRate((index + 0.5) / _BINS) for index in range(_BINS)]

    def __getitem__(self, confidence: float) -> HitRate:
        return self._rates[min(max(int(confidence * _BINS), 0), _BINS - 1)]


class PassCosts:
    """How the time of a decode step grows with its padded size.

    A machine's speed drifts and contexts grow, so a step is compared only with the one before it.
    """

    def __init__(self) -> None:
        # For each size, these are estimates of log(its time / the next smaller size's time).
        self._increases: dict[int, deque[float]] = {}
        self._last: tuple[int, float] | None = None
        self._captured: set[int] = set()
        self._steps = 0

    def ratio(self, rows: int, others: int) -> float:
        """Returns the time for `rows` as a multiple of the time for `others`."""
        between = self._between(*sorted([bucket(rows), bucket(others)]))
        increase = sum(max(0, median_low(each)) for each in between)
        return math.exp(increase if rows > others else -increase)

    def is_captured(self, rows: int) -> bool:
        """A size's first step also records its graph, and says nothing of later ones."""
        return bucket(rows) in self._captured

    def note(self, rows: int, seconds: float) -> None:
        size, last, is_replayed = bucket(rows), self._last, self.is_captured(rows)
        self._captured.add(size)
        self._steps += 1
        if not self._steps % _DOUBT_EVERY:  # or a size that once seemed slow would stay untried
            for each in self._increases.values():
                each.append(median_low(each) / 2)
        self._last = now = (size, seconds) if is_replayed else None
        if now and last and last[0] != size:
            (small, shorter), (large, longer) = sorted([now, last])
            between = self._between(small, large)
            error = math.log(longer / shorter) - sum(map(median_low, between))
            for each in between:
                each.append(median_low(each) + error / len(between))

    def interrupt(self) -> None:
        self._last = None

    def _between(self, small: int, large: int) -> list[deque[float]]:
        found = []
        while small < large:
            if (size := bucket(small + 1)) not in self._increases:
                prior = math.log((_RIDGE_ROWS + size) / (_RIDGE_ROWS + small))
                self._increases[size] = deque([prior], _TIMINGS)
            found.append(self._increases[small := size])
        return found
