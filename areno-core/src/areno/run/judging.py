"""This module decides from evaluations which step is best, and when to stop or go back."""

import math
from collections.abc import Sequence

from areno.base.records import Line


def standing(line: Line) -> float | None:
    """Returns how good a step's evaluation was, if it had one. Higher is better."""
    if "eval/reward_failures" in line:
        return line.get("eval/rewards_mean")
    return next((-value for key, value in line.items() if key.startswith("eval/")), None)


def best_step(metrics: Sequence[Line], with_start: bool = False) -> int | None:
    """Returns the step with the highest held-out reward, or with no reward, the lowest first
    evaluation metric. The latest step wins a tie. Step 0 is the model that the run started from."""
    ranked = [(standing(line), line["step"]) for line in metrics if line["step"] or with_start]
    finite = [(value, step) for value, step in ranked if value is not None and math.isfinite(value)]
    return max(finite)[1] if finite else None


def has_stalled(metrics: Sequence[Line], patience: int | None) -> bool:
    """Returns whether the last `patience` evaluations are all no better than one before them."""
    scores = (
        [score for line in metrics if (score := standing(line)) is not None] if patience else []
    )
    return bool(patience and scores[:-patience] and max(scores[:-patience]) >= max(scores))


def step_to_return_to(earlier: Sequence[Line], latest: Line, threshold: float | None) -> int | None:
    """Returns the best of the `earlier` steps, if `latest` is worse by more than `threshold`."""
    if threshold is None or (best := best_step(earlier, with_start=True)) is None:
        return None
    then, now = standing(next(line for line in earlier if line["step"] == best)), standing(latest)
    return None if then is None or now is None or now >= then - threshold else best
