"""This module reads a run's logs for what a person would want to be told about it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from areno.base.records import Line
from areno.run.best_checkpoint import Ranking
from areno.run.estimates import mean_and_interval, with_failures

# Each of these metrics is worth a remark once its recent mean is over the limit.
_REMARKS = {
    "rollout/no_signal_frac": (
        0.5,
        "of the recent groups had equal rewards, and so taught nothing. If their rewards are low, "
        "give partial credit or start with supervised rows. If high, use harder rows.",
    ),
    "rollout/truncated_frac": (
        0.25,
        "of the recent responses were cut off. Raise --max-new-tokens, unless that is intended.",
    ),
}


def findings(settings: Mapping[str, Any], metrics: Sequence[Line]) -> Iterator[str]:
    for key, (limit, remark) in _REMARKS.items():
        values = [line[key] for line in metrics if key in line]
        if values and (recent := fmean(values[-max(3, len(values) // 4) :])) > limit:
            yield f"{recent:.0%} {remark}"
    ranking = _ranking(settings, metrics)
    evaluated = [line["step"] for line in metrics if ranking.standing(line) is not None]
    if len(evaluated) > 1 and (best := ranking.best_step(metrics, True)) != evaluated[-1]:
        yield (
            f"The held-out result was best after step {best}, which is saved as `best`."
            if best
            else "The held-out result never beat the start. Check the rows, and try another --lr."
        )


def _ranking(settings: Mapping[str, Any], metrics: Sequence[Line]) -> Ranking:
    if "ranked_by" in settings:
        return Ranking(*settings["ranked_by"])
    # Format version 1 ranked by the reward, or else by the first metric of an evaluation.
    keys = [key for line in metrics for key in line if key.startswith("eval/")]
    if not keys or "eval/rewards_mean" in keys:
        return Ranking("eval/rewards_mean")
    return Ranking(keys[0], greater_is_better=False)


def results(
    metrics: Sequence[Line], first: Sequence[Line], last: Sequence[Line]
) -> list[dict[str, Any]]:
    """Returns each held-out measure before and after. `first` and `last` are held-out samples."""
    found: list[dict[str, Any]] = []
    for key in ("eval/rewards_mean", "eval/loss", "eval/pair_accuracy", "eval/reverse_kl"):
        if lines := [line for line in metrics if math.isfinite(line.get(key, math.nan))]:
            before = [lines[0][key], None] if lines[0]["step"] == 0 else None
            found.append(
                {
                    "key": key,
                    "before": before,
                    "after": [lines[-1][key], None],
                    "step": lines[-1]["step"],
                }
            )
    scores = [
        dict(
            zip((s["row"] for s in each), with_failures([s["reward"] for s in each]), strict=False)
        )
        for each in (first, last)
    ]
    if all(scores) and found and found[0]["key"] == "eval/rewards_mean":
        early, late = scores
        for name, own in zip(("before", "after"), scores, strict=True):
            found[0][name] = found[0][name] and mean_and_interval([[each] for each in own.values()])
        # The rows are the same before and after, so a change is surer than the two intervals say.
        if changes := [late[row] - early[row] for row in early.keys() & late.keys()]:
            found[0]["change"] = found[0]["before"] and _change(changes)
    return found


def _change(changes: Sequence[float]) -> tuple[float, list[float] | None]:
    """The interval is symmetric, because rows might have fallen even if none of these did."""
    mean, ends = mean_and_interval([[each] for each in changes])
    half = max(abs(end - mean) for end in ends or [mean])
    return mean, ends and [mean - half, mean + half]
