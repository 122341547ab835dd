"""Evaluation statistics: confidence intervals and paired differences."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean, variance
from typing import Any

_Z = NormalDist().inv_cdf(0.975)


def mean_and_interval(groups: Sequence[Sequence[float]]) -> tuple[float, list[float] | None]:
    """Returns the mean over rows, and its 95% confidence interval. The row is the unit, because
    a row's samples are not independent."""
    means = [fmean(group) for group in groups]
    mean, rows = fmean(means), len(means)
    if rows < 2:
        return mean, None
    error = math.sqrt(variance(means) / rows)
    if not all(reward in (0, 1) for group in groups for reward in group):
        return mean, [mean - _Z * error, mean + _Z * error]
    # Wilson's interval holds near 0 and 1. It uses as many trials as would give this error.
    worth = mean * (1 - mean) / error**2 if error else rows
    trials = min(max(worth, rows), sum(map(len, groups)))
    pull = _Z**2 / trials
    centre = (mean + pull / 2) / (1 + pull)
    half = _Z * math.sqrt(mean * (1 - mean) / trials + pull / (4 * trials)) / (1 + pull)
    return mean, [max(0.0, centre - half), min(1.0, centre + half)]


def paired_difference(
    first: Mapping[Any, Sequence[float]], second: Mapping[Any, Sequence[float]]
) -> tuple[float, list[float] | None]:
    """Returns the mean of `second` minus `first` over the rows in both, and its 95% interval. That
    is symmetric, because rows might have fallen even if none of these did."""
    changes = [[fmean(second[row]) - fmean(first[row])] for row in first if row in second]
    mean, ends = mean_and_interval(changes)
    if not ends:
        return mean, None
    half = max(abs(end - mean) for end in ends)
    if mean < 0 and all(change in (0, -1) for (change,) in changes):
        gain, mirrored = paired_difference(second, first)
        return -gain, mirrored and [-end for end in reversed(mirrored)]
    if all(change in (0, 1) for (change,) in changes):
        return mean, [mean - half, min(1.0, mean + half)]
    half *= _student_t(len(changes) - 1) / _Z  # runs may share only a few rows
    return mean, [mean - half, mean + half]


def _student_t(degrees: int) -> float:
    """Returns the 97.5th percentile. Past 3 degrees of freedom, Fisher's series is within 0.3%."""
    series = _Z + 2.372 / degrees + 2.823 / degrees**2 + 2.556 / degrees**3
    return {1: 12.706, 2: 4.303, 3: 3.182}.get(degrees, series)
