"""Picks the best checkpoint from held-out results, and decides on early stopping and rollback."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from areno.base.errors import ArenoError
from areno.base.records import Line
from areno.run.algorithm import Algorithm
from areno.settings.run import RewardConfig

_REWARD, _UNSCORED = "eval/rewards_mean", "eval/unscored_frac"


class Ranking(NamedTuple):
    """The held-out metric by which a run ranks its steps. It is empty if the run ranks none."""

    metric: str = ""
    greater_is_better: bool = True

    @classmethod
    def of(cls, algorithm: Algorithm[Any]) -> Self:
        config, own = algorithm.config, algorithm.metric_for_best
        if getattr(config, "eval_reward", None) or (not own and isinstance(config, RewardConfig)):
            return cls(_REWARD)
        if own:
            return cls(f"eval/{own}", algorithm.greater_is_better)
        if config.early_stopping_patience or config.rollback_threshold is not None:
            raise ArenoError(
                f"{config.algo} declares no `metric_for_best`, so nothing says when to stop early "
                "or roll back. Declare one, or drop those settings."
            )
        return cls()

    def standing(self, line: Line) -> float | None:
        """Returns a step's held-out score, signed so that higher is better. It is None if the step
        was not evaluated, or if the reward failed on most samples."""
        is_outage = self.metric == _REWARD and line.get(_UNSCORED, 0) > 0.5
        if self.metric not in line or is_outage:
            return None
        value = line[self.metric] * (1 if self.greater_is_better else -1)
        return value if math.isfinite(value) else -math.inf

    def best_step(self, metrics: Sequence[Line], with_start: bool = False) -> int | None:
        """The latest step wins a tie. Step 0 is the model that the run started from."""
        ranked = [(self.standing(line), line["step"]) for line in metrics]
        sound = [(value, step) for value, step in ranked if value not in (None, -math.inf)]
        return max((each for each in sound if each[1] or with_start), default=(0, None))[1]

    def has_stalled(self, metrics: Sequence[Line], patience: int | None) -> bool:
        """Returns whether the last `patience` evaluations are no better than one before them."""
        if not patience:
            return False
        scores = [score for line in metrics if (score := self.standing(line)) is not None]
        return bool(scores[:-patience]) and max(scores[:-patience]) >= max(scores)

    def step_to_return_to(
        self, earlier: Sequence[Line], latest: Line, threshold: float | None
    ) -> int | None:
        """Returns the best of the `earlier` steps, if `latest` is worse by over `threshold`."""
        if threshold is None or (best := self.best_step(earlier, with_start=True)) is None:
            return None
        then = self.standing(next(line for line in earlier if line["step"] == best))
        if then is None or (now := self.standing(latest)) is None:
            return None
        if self.metric == _REWARD and (unscored := latest.get(_UNSCORED)):
            # The mean counts an unscored row as the worst, so an outage would look like a fall.
            now = (1 - unscored) * latest.get("eval/scored_mean", now) + unscored * then
        return best if now < then - threshold else None
