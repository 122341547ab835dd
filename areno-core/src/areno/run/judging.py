"""This module decides, from a run's evaluations, when to stop early and when to roll back."""

from collections.abc import Sequence

from areno.base.records import Line
from areno.run.checkpoints import best_step, standing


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
