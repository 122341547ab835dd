"""Diagnoses of a run's metrics, such as overfitting or truncation, each with advice."""

import math
from collections.abc import Iterator
from statistics import fmean

from areno.plugin import Ranking
from areno_tools.report.runs import NamedRun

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
_LEFT_OUT = ("reward_failed", "bad_score", "too_long", "too_stale", "damaged")
_OVERFIT_RISE, _UNSTABLE_RISE = 1.02, 2


def findings(run: NamedRun) -> Iterator[str]:
    for key in ("train/loss", "train/grad_norm", "eval/loss"):
        if broken := [step for step, value in run.series(key).items() if not math.isfinite(value)]:
            yield f"{key} was not finite, first at step {broken[0]} and last at step {broken[-1]}."
    for key, (limit, remark) in _REMARKS.items():
        if (values := [*run.finite(key).values()]) and (recent := _recent(values)) > limit:
            yield f"{recent:.0%} {remark}"
    if not run.series("rollout/generated_tokens"):
        yield from _losses(run)  # a policy-gradient loss says nothing by its size
    for step, share in [*run.finite("eval/unscored_frac").items()][-1:]:
        if share:
            yield f"At step {step}, {share:.0%} of the held-out samples got no score."
    counts = {cause: sum(run.finite(f"online/{cause}").values()) for cause in _LEFT_OUT}
    if causes := ", ".join(f"{count:.0f} as {cause}" for cause, count in counts.items() if count):
        yield f"Episodes were set aside: {causes}."
    if steps := [*run.series("train/rolled_back")]:
        yield f"The weights of step {steps[-1]} were rolled back, so its result is not the model's."
    ranking = _ranking(run)
    evaluated = [line["step"] for line in run.metrics if ranking.standing(line) is not None]
    if len(evaluated) > 1 and (best := ranking.best_step(run.metrics, True)) != evaluated[-1]:
        saved = ", which is saved as `best`" if (run.folder / "best").exists() else ""
        yield (
            f"The held-out result was best after step {best}{saved}."
            if best
            else "The held-out result never beat the start. Check the rows, and try another --lr."
        )


def _recent(values: list[float]) -> float:
    return fmean(values[-max(3, len(values) // 4) :])


def _losses(run: NamedRun) -> Iterator[str]:
    train, held_out = run.finite("train/loss"), run.finite("eval/loss")
    if not (losses := [*train.values()]):
        return
    if min(losses[len(losses) // 2 :][-3:]) > _UNSTABLE_RISE * max(losses[0], 0.1):
        yield f"The training loss rose from {losses[0]:.3f} to {losses[-1]:.3f}. Lower --lr."
    elif held_out:
        best, last = min(held_out, key=held_out.__getitem__), max(held_out)
        then = _recent([loss for step, loss in train.items() if step <= best] or losses[:1])
        if held_out[last] > _OVERFIT_RISE * abs(held_out[best]) and _recent(losses) < then:
            yield (
                f"The model is overfitting: since step {best} the training loss has fallen, and "
                f"the held-out loss has risen from {held_out[best]:.3f} to {held_out[last]:.3f}. "
                "Use more rows or fewer epochs."
            )


def _ranking(run: NamedRun) -> Ranking:
    if run.ranking:
        return run.ranking
    # Format version 1 ranked by the reward, or else by the first metric of an evaluation.
    keys = [key for line in run.metrics for key in line if key.startswith("eval/")]
    if not keys or "eval/rewards_mean" in keys:
        return Ranking("eval/rewards_mean")
    return Ranking(keys[0], greater_is_better=False)
