"""Calls a reward function, in either of its two forms."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from areno.errors import ArenoError
from areno.run.usercode import load_function, user_traceback

_FORMS = "reward_fn(example, completions) -> list[float], or reward_fn(record) -> float"


class RewardRecord(BaseModel):
    """One sample, as `reward_fn(record)` sees it."""

    prompt: str | list[dict[str, Any]]
    completion: str  # special tokens kept
    rendered_completion: str | None = None
    final_answer: str | None = None  # the completion without special tokens
    answer: Any = None
    messages: list[dict[str, Any]] = []
    tokens: list[int] = []
    logprobs: list[float] = []
    loss_mask: list[bool] = []
    source_record: dict[str, Any] = {}
    metadata: dict[str, Any] = {}


def load_reward_fn(path: str | Path) -> Callable[..., Any]:
    return load_function(path, "reward_fn", "reward file")


class Reward:
    def __init__(self, function: Callable[..., Any], origin: object) -> None:
        self._name = f"The reward function in {origin}"
        self._function = function
        if inspect.iscoroutinefunction(self._function):
            raise ArenoError(f"{self._name} is async. Make it a plain function.")
        signature = inspect.signature(self._function)
        counts = [count for count in (1, 2) if _accepts(signature, count)]
        if not counts:
            raise ArenoError(f"{self._name} takes {signature}. Write {_FORMS}.")
        self._takes_group = counts == [2] or "completions" in signature.parameters
        if self._takes_group and (2 not in counts or "prompts" in signature.parameters):
            raise ArenoError(f"{self._name} takes {signature}. Write {_FORMS}.")

    def score(self, group: Sequence[RewardRecord], place: str) -> list[float]:
        """The rewards of one row's samples. NaN marks a sample that got no finite score."""
        # Copies, so that a function which edits its row cannot change the dataset.
        records = [copy.deepcopy(record) for record in group]
        if not self._takes_group:
            return [self._number(self._call(place, record), place) for record in records]
        scores = self._call(place, records[0].source_record, [r.final_answer for r in records])
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != len(records):
            raise ArenoError(
                f"{self._name} returned {scores!r:.80} for {len(records)} completions ({place}). "
                "Return a list with one number for each."
            )
        return [self._number(score, place) for score in scores]

    def _call(self, place: str, *arguments: Any) -> Any:
        try:
            return self._function(*arguments)
        except (Exception, SystemExit) as error:
            raise ArenoError(
                f"{self._name} failed on {place}:\n{user_traceback(error)}\n"
                "Fix it: a wrong answer should get a low number, and None leaves a sample out."
            ) from error

    def _number(self, score: Any, place: str) -> float:
        if score is None:
            return math.nan
        score = score.tolist() if hasattr(score, "tolist") else score
        if not hasattr(score, "__float__"):
            raise ArenoError(
                f"{self._name} gave {score!r:.80} as a score ({place}). Give a number."
            )
        return float(score) if math.isfinite(score) else math.nan


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True
