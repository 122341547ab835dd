"""The scorer runs reward functions on groups of samples in a process pool, and sums the terms."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

import cloudpickle

from areno.base.errors import ArenoError
from areno.base.process_pool import ProcessDied, ProcessPool
from areno.base.signals import result_of
from areno.rewards.calling import Failure, RewardFunctions, TermResult, timed_out
from areno.rewards.record import RewardRecord
from areno.rewards.spec import RewardSpec

# An async function is cancelled at the limit. It is killed this much later, if it blocks its loop.
_GRACE_S = 1.0
_FIRST_BACKOFF_S = 0.5


@dataclass(frozen=True)
class Score:
    """A `Score` is one sample's reward: the weighted total, its terms, and the first failure."""

    total: float = math.nan
    terms: Mapping[str, float] = field(default_factory=dict)  # before weighting
    failure: Failure | None = None

    def plus(self, name: str, outcome: TermResult, weight: float = 1.0) -> "Score":
        if outcome is None:
            return self
        if isinstance(outcome, Failure):
            named = replace(outcome, detail=f"The reward '{name}' failed:\n{outcome.detail}")
            return Score(math.nan, self.terms, self.failure or named)
        so_far = self.total if self.terms or self.failure else 0.0
        return Score(so_far + weight * outcome, {**self.terms, name: outcome}, self.failure)


class Scorer:
    def __init__(
        self,
        specs: Sequence[RewardSpec],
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
        if not workers:
            self._host = RewardFunctions(specs, None)
            self._one_by_one = [False] * len(specs)
            return
        try:
            cloudpickle.dumps(specs)
        except Exception as error:
            raise ArenoError(
                f"A reward cannot be sent to a worker process: {error}. Make what it needs "
                "inside the function, or set reward_in_process=True."
            ) from error
        self._host = ProcessPool(workers, partial(RewardFunctions, specs, timeout))
        try:
            self._one_by_one = result_of(
                self._host.submit(partial(self._host.call, RewardFunctions.one_by_one))
            )
        except BaseException as error:
            self.close()
            if isinstance(error, ProcessDied):
                raise ArenoError(
                    f"A reward worker died while loading the rewards: {error}"
                ) from None
            raise

    def close(self) -> None:
        self._closed.set()
        self._host.close()

    def submit(self, group: Sequence[RewardRecord]) -> Callable[[], list[Score]]:
        """Starts scoring one row's samples. The returned function waits for their scores."""
        calls = [
            [self._start(index, part) for part in ([[r] for r in group] if alone else [group])]
            for index, alone in enumerate(self._one_by_one)
        ]

        def wait() -> list[Score]:
            scores = [Score()] * len(group)
            for name, spec, parts in zip(self.names, self._specs, calls, strict=True):
                outcomes = [each for call in parts for each in result_of(call)]
                pairs = zip(scores, outcomes, strict=True)
                scores = [score.plus(name, outcome, spec.weight) for score, outcome in pairs]
            return scores

        return wait

    def _start(self, index: int, records: Sequence[RewardRecord]) -> Future[list[TermResult]]:
        task = partial(self._score, index, records)
        if isinstance(self._host, ProcessPool):
            return self._host.submit(task)
        done: Future[list[TermResult]] = Future()
        done.set_result(task())
        return done

    def _score(self, index: int, records: Sequence[RewardRecord]) -> list[TermResult]:
        outcomes = self._try(index, records)
        for attempt in range(self._retries):
            broken = [isinstance(each, Failure) and each.cause != "no score" for each in outcomes]
            if not any(broken) or self._closed.wait(_FIRST_BACKOFF_S * 2**attempt):
                break
            again = self._try(index, records)
            outcomes = [
                new if bad else old for old, new, bad in zip(outcomes, again, broken, strict=True)
            ]
        return outcomes

    def _try(self, index: int, records: Sequence[RewardRecord]) -> list[TermResult]:
        if isinstance(self._host, RewardFunctions):
            return self._host.score(index, records)
        limit = self._timeout and self._timeout + _GRACE_S * (not self._one_by_one[index])
        try:
            score = partial(RewardFunctions.score, index=index, group=records)
            return self._host.call(score, limit)
        except TimeoutError:
            return [timed_out(self._timeout)] * len(records)
        except ProcessDied as error:
            return [Failure("error", f"Its process died. {error}")] * len(records)
