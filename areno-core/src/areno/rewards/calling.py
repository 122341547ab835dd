"""The part of scoring that runs in a reward worker: calling the functions and reading results."""

import asyncio
import copy
import inspect
import json
import math
import sys
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal

from areno.base.errors import ArenoError
from areno.base.secrets import declare_secret, fields_without_secrets, quoted_error
from areno.plugins.usercode import user_traceback
from areno.rewards.forms import (
    ONE_BY_ONE,
    Form,
    by_sample,
    call_on_group,
    call_on_sample,
    form_of,
    plain,
)
from areno.rewards.record import RewardRecord
from areno.rewards.spec import RewardSpec

Cause = Literal["error", "timeout", "no score", "agent error", "agent timeout", "agent crash"]


@dataclass(frozen=True)
class Failure:
    cause: Cause
    detail: str  # for the terminal. No file holds it, as it may quote anything
    error_type: str = ""  # the name of the exception's class, if there was one


@dataclass(frozen=True)
class Scored:
    value: float
    details: Mapping[str, Any] = field(default_factory=dict)  # what came beside `score`, as JSON


# None means that the term does not apply to the sample.
TermResult = Scored | Failure | None


@dataclass(frozen=True)
class TermKind:
    form: Form
    is_async: bool
    checks_rows: bool  # the function has `areno_check`
    max_calls: int  # at once, over all the workers


class RewardFunctions:
    def __init__(
        self, specs: Sequence[RewardSpec], columns: Collection[str], timeout: float | None
    ) -> None:
        for spec in specs:
            if spec.argument and not spec.has_plain_argument:
                declare_secret(spec.argument)
        self._functions = [spec.load() for spec in specs]
        self._kinds = [
            TermKind(
                form_of(function, spec.target, columns),
                any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
                hasattr(function, "areno_check"),
                getattr(function, "areno_max_calls", sys.maxsize),
            )
            for function, spec in zip(self._functions, specs, strict=True)
        ]
        self._timeout, self._columns = timeout, sorted(columns, key=str)
        # Keep one event loop, since a client made at import binds to the first loop that uses it.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def kinds(self) -> list[TermKind]:
        return self._kinds

    def check(self, index: int, records: Sequence[RewardRecord]) -> list[str | None]:
        """Returns, for each record, why the term cannot score its row, or None if it can."""
        check = getattr(self._functions[index], "areno_check")  # noqa: B009
        return [_objection(_attempt(check, record)) for record in records]

    def score(self, index: int, group: Sequence[RewardRecord], as_chats: bool) -> list[TermResult]:
        function, form = self._functions[index], self._kinds[index].form
        # Pass copies, so that a function which edits its row cannot change what the next one sees.
        group = [copy.deepcopy(record) for record in group]
        if form in ONE_BY_ONE:
            calls = [_attempt(call_on_sample, function, form, record) for record in group]
            return [_outcome(result, False) for result in self._finish(calls)]
        call = _attempt(call_on_group, function, form, group, as_chats, self._columns)
        (result,) = self._finish([call])
        if not isinstance(result, BaseException | Failure):
            result = _attempt(by_sample, result, len(group))
        if isinstance(result, BaseException | Failure):
            return [_outcome(result, False)] * len(group)
        if not isinstance(result, list | tuple) or len(result) != len(group):
            detail = f"It returned {quoted_error(repr(result)):.80} for {len(group)} completions."
            return [Failure("error", f"{detail} Return a list, one number for each.")] * len(group)
        return [_outcome(score, form == "trl") for score in result]

    def close(self) -> None:
        _outside_any_loop(self._runner.close)

    def _finish(self, results: list[Any]) -> list[Any]:
        """Awaits, all at once, the results that need it."""
        if not any(map(inspect.isawaitable, results)):
            return results

        async def together() -> list[Any]:
            return await asyncio.gather(*map(self._await, results))

        return _outside_any_loop(lambda: self._runner.run(together()))

    async def _await(self, result: Awaitable[Any] | Any) -> Any:
        try:
            async with asyncio.timeout(self._timeout) as limit:
                return await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return timed_out(self._timeout) if limit.expired() else error


def timed_out(seconds: float | None) -> Failure:
    return Failure("timeout", f"It took more than {seconds:g} s (--reward-timeout-s).")


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        return error


def _objection(result: Any) -> str | None:
    if isinstance(result, ArenoError):
        return str(result)
    return user_traceback(result) if isinstance(result, BaseException) else None


def _outcome(result: Any, may_abstain: bool) -> TermResult:
    if isinstance(result, Failure):
        return result
    if isinstance(result, BaseException):
        return Failure("error", user_traceback(result), type(result).__name__)
    details = {}
    if isinstance(result, Mapping) and "score" in result:
        details = {str(key): value for key, value in result.items() if key != "score"}
        result = result["score"]
    if (result := plain(result)) is None:
        return None if may_abstain else Failure("no score", "It gave None.")
    try:
        score = float(result.__float__())
    except (AttributeError, TypeError, ValueError, OverflowError):
        advice = "Give a number, or a mapping with one under 'score'."
        return Failure("error", f"It gave {quoted_error(repr(result)):.80} as a score. {advice}")
    if not math.isfinite(score):
        return Failure("no score", f"It gave {score}.")
    fields = {key: _as_json(value) for key, value in details.items()}
    return Scored(score, fields and fields_without_secrets(fields))


def _as_json(value: Any) -> Any:
    """Returns `value` as a log can hold it: as JSON where it can be, and otherwise as its text."""
    try:
        return json.loads(json.dumps(plain(value), allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return str(value)


def _outside_any_loop(function: Callable[[], Any]) -> Any:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # as in a notebook
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function).result()
    return function()
