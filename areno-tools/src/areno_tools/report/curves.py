"""The charts of the report, thinned to a bounded number of points."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from areno_tools.report.runs import NamedRun

_BUCKETS = 200
_MAIN = {
    "rollout/rewards_mean": "Reward",
    "eval/rewards_mean": "Held-out reward",
    "train/loss": "Loss",
    "rollout/rewards_std": "Spread of a group's rewards",
    "rollout/no_signal_frac": "Share of groups with no signal",
    "rollout/truncated_frac": "Share of responses cut off",
    "rollout/response_length": "Response length (tokens)",
    "rollout/entropy": "Entropy (nats a token)",
    "train/logprob_gap_max": "Log-prob gap, sampler to trainer",
    "time/step_s": "Time a step (s)",
}


def charts(experiments: Sequence[Sequence[NamedRun]]) -> Iterator[dict[str, Any]]:
    keys = {key for runs in experiments for run in runs for line in run.metrics for key in line}
    drawn = {key: [key] for key in (*_MAIN, *sorted(keys)) if key in keys and key != "step"}
    if {"train/loss", "eval/loss"} <= keys:
        drawn["train/loss"] += drawn.pop("eval/loss")
    for key, own in drawn.items():
        curves = [
            {"experiment": index, "held_out": each != key, **_curve(runs, each)}
            for index, runs in enumerate(experiments)
            for each in own
        ]
        title = _MAIN.get(key, key) + (" (held-out is dashed)" if own[1:] else "")
        yield {"key": key, "title": title, "main": key in _MAIN, "curves": curves}


def _curve(runs: Sequence[NamedRun], key: str) -> dict[str, Any]:
    """A point is [step, mean, min, max] over the runs. `broken` steps had no finite value."""
    values, broken = defaultdict(list), set()
    for step, value in (each for run in runs for each in run.series(key).items()):
        if math.isfinite(value):
            values[step].append(value)
        else:
            broken.add(step)
    points = [(step, sum(v) / len(v), min(v), max(v)) for step, v in sorted(values.items())]
    return {
        "points": [[step, *(float(f"{v:.5g}") for v in rest)] for step, *rest in _thinned(points)],
        "broken": [point[0] for point in _thinned([(step, 0, 0, 0) for step in sorted(broken)])],
    }


def _thinned(points: Sequence[tuple[int, float, float, float]]) -> list[tuple[Any, ...]]:
    """Keeps both ends and each bucket's lowest and highest point, so that no spike is lost."""
    kept, size = {*points[:1], *points[-1:]}, len(points) // _BUCKETS + 1
    for start in range(0, len(points), size):
        bucket = points[start : start + size]
        kept |= {min(bucket, key=lambda p: p[2]), max(reversed(bucket), key=lambda p: p[3])}
    return sorted(kept)
