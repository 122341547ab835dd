"""The scorer runs reward functions on groups of samples in a process pool, and sums the terms."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

import cloudpickle

from areno.base.errors import ArenoError
from areno.base.process_pool import ProcessDied, ProcessPool
from areno.base.signals import result_of
from areno.rewards.calling import Failure, RewardFunctions, TermKind, TermResult, timed_out
from areno.rewards.forms import ONE_BY_ONE
from areno.rewards.record import RewardRecord
from areno.rewards.spec import RewardSpec

T = TypeVar("T")

# An async function is cancelled at the limit. It is killed this much later, if it blocks its loop.
_GRACE_S = 1.0
_FIRST_BACKOFF_S = 0.5


@dataclass(frozen=True)
class Score:
    """One sample's reward: the weighted total, its terms, and the first failure."""

    total: float = math.nan
    terms: Mapping[str, float] = field(default_factory=dict)  # before weighting
    failure: Failure | None = None
    details: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by term
    weights: Mapping[str, float] = field(default_factory=dict)

    def plus(self, name: str, outcome: TermResult, weight: float = 1.0) -> "Score":
        if outcome is None:
            return self
        if isinstance(outcome, Failure):
            named = replace(outcome, detail=f"The reward '{name}' failed:\n{outcome.detail}")
            return replace(self, total=math.nan, failure=self.failure or named)
        so_far = self.total if self.terms or self.failure else 0.0
        details = {**self.details, name: outcome.details} if outcome.details else self.details
        terms, weights = {**self.terms, name: outcome.value}, {**self.weights, name: weight}
        return Score(so_far + weight * outcome.value, terms, self.failure, details, weights)


@dataclass(frozen=True)
class Pending(Generic[T]):
    """A result that may still be waiting for reward functions."""

    result: Callable[[], T]  # this waits for the calls
    calls: list[Future[Any]] = field(default_factory=list)

    @property
    def is_ready(self) -> bool:
        """Forgets the calls that have returned, because this is asked at every decode step."""
        while self.calls and self.calls[-1].done():
            self.calls.pop()
        return not self.calls


class Scorer:
    def __init__(
        self,
        specs: Sequence[RewardSpec],
        columns: Collection[str],
        workers: int | None,
        timeout: float | None,
        retries: int = 0,
    ) -> None:
        """Loads the rewards. With no `workers`, they run in this process, with no time limit."""
        self._specs = specs
        seen: Counter[str] = Counter()
        self.names = []
        for spec in specs:
            seen[spec.name] += 1
            self.names.append(spec.name + (f"_{seen[spec.name]}" if seen[spec.name] > 1 else ""))
        self._timeout, self._retries, self._closed = timeout, retries, threading.Event()
        self._host: ProcessPool[RewardFunctions] | RewardFunctions
        self._as_chats: dict[int, bool] = {}  # for the terms that `choose_texts_or_chats` settled
        if not workers:
            self._host = RewardFunctions(specs, columns, None)
            self._kinds = self._host.kinds()
            return
        try:
            cloudpickle.dumps(specs)
        except Exception as error:
            raise ArenoError(
                f"A reward cannot be sent to a worker process: {error}. Make what it needs "
                "inside the function, or set reward_in_process=True."
            ) from error
        self._host = ProcessPool(workers, partial(RewardFunctions, specs, columns, timeout))
        try:
            self._kinds = self._ask(RewardFunctions.kinds)
        except BaseException as error:
            self.close()
            if isinstance(error, ProcessDied):
                raise ArenoError(
                    f"A reward worker died while loading the rewards: {error}"
                ) from None
            raise
        self._turns = [threading.Semaphore(kind.max_calls) for kind in self._kinds]

    def close(self) -> None:
        self._closed.set()
        self._host.close()

    def unreadable(self, records: Callable[[], Sequence[RewardRecord]]) -> list[list[str | None]]:
        """Returns, for each term that checks rows, its objection to each record's row, or None."""
        return [
            self._ask(partial(RewardFunctions.check, index=index, records=records()))
            for index, kind in enumerate(self._kinds)
            if kind.checks_rows
        ]

    def choose_texts_or_chats(self, groups: Sequence[Sequence[RewardRecord]]) -> None:
        """Decides whether each TRL function gets texts or chats, which its signature does not say.
        It is tried on dummy `groups` in their prompts' form, and after a type error in the other.
        """
        for index in (i for i, kind in enumerate(self._kinds) if kind.form == "trl"):
            for group in groups if index not in self._as_chats else ():
                usual = not isinstance(group[0].prompt, str)
                for as_chats in (usual, not usual):
                    outcome = self._try(index, group, as_chats)[0]
                    error = outcome.error_type if isinstance(outcome, Failure) else ""
                    if error not in ("TypeError", "AttributeError"):
                        break
                if not error:
                    self._as_chats[index] = as_chats
                    break

    def submit(self, group: Sequence[RewardRecord]) -> Pending[list[Score]]:
        """Starts scoring one row's samples."""
        calls = [
            [self._start(i, part) for part in ([[r] for r in group] if _alone(kind) else [group])]
            for i, kind in enumerate(self._kinds)
        ]

        def wait() -> list[Score]:
            scores = [Score()] * len(group)
            for name, spec, parts in zip(self.names, self._specs, calls, strict=True):
                outcomes = [each for call in parts for each in result_of(call)]
                pairs = zip(scores, outcomes, strict=True)
                scores = [score.plus(name, outcome, spec.weight) for score, outcome in pairs]
            return scores

        return Pending(wait, [call for parts in calls for call in parts])

    def _start(self, index: int, records: Sequence[RewardRecord]) -> Future[list[TermResult]]:
        task = partial(self._score, index, records)
        if isinstance(self._host, ProcessPool):
            return self._host.submit(task)
        done: Future[list[TermResult]] = Future()
        done.set_result(task())
        return done

    def _score(self, index: int, records: Sequence[RewardRecord]) -> list[TermResult]:
        as_chats = self._as_chats.get(index, not isinstance(records[0].prompt, str))
        outcomes = self._try(index, records, as_chats)
        for attempt in range(self._retries):
            broken = [isinstance(each, Failure) and each.cause != "no score" for each in outcomes]
            if not any(broken) or self._closed.wait(_FIRST_BACKOFF_S * 2**attempt):
                break
            again = self._try(index, records, as_chats)
            outcomes = [
                new if bad else old for old, new, bad in zip(outcomes, again, broken, strict=True)
            ]
        return outcomes

    def _ask(self, method: Callable[[RewardFunctions], T]) -> T:
        if isinstance(self._host, RewardFunctions):
            return method(self._host)
        return result_of(self._host.submit(partial(self._host.call, method)))

    def _try(self, index: int, records: Sequence[RewardRecord], as_chats: bool) -> list[TermResult]:
        if isinstance(self._host, RewardFunctions):
            return self._host.score(index, records, as_chats)
        limit = self._timeout and self._timeout + _GRACE_S * (not _alone(self._kinds[index]))
        try:
            score = partial(RewardFunctions.score, index=index, group=records, as_chats=as_chats)
            with self._turns[index]:
                return self._host.call(score, limit)
        except TimeoutError:
            return [timed_out(self._timeout)] * len(records)
        except ProcessDied as error:
            return [Failure("error", f"Its process died. {error}")] * len(records)


def _alone(kind: TermKind) -> bool:
    """Returns whether each sample gets a call to a worker of its own. Async calls run together."""
    return kind.form in ONE_BY_ONE and not kind.is_async
