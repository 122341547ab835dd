"""This module calls reward functions, whatever their signature. It runs in a reward worker."""

import asyncio
import copy
import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

from areno.base.errors import ArenoError
from areno.base.plugins.usercode import user_traceback
from areno.chat.chat import as_chat
from areno.rewards.record import RewardRecord
from areno.rewards.spec import RewardSpec

Cause = Literal["error", "timeout", "no score", "agent error", "agent timeout", "agent crash"]
Form = Literal["record", "records", "group", "columns"]

_FORMS = (
    "reward_fn(record) -> float, reward_fn(example, completions) -> list[float], or as for TRL, "
    "reward_fn(prompts, completions, **kwargs) -> list[float]"
)
# `f(completion, answer)` would pass for `f(example, completions)`, and fail obscurely.
_TEXT_NAMES = {"completion", "response", "text", "output"}
_BATCH_KEYWORDS = {"prompts", "completions", "completion_ids"}
_ROW_NAMES = {"example", "row", "record", "sample", "item"}


@dataclass(frozen=True)
class Failure:
    cause: Cause
    detail: str
    error_type: str = ""  # the name of the exception's class, if there was one

    @property
    def gist(self) -> str:
        """Returns the last line of `detail`, which in a traceback is the exception."""
        return self.detail.splitlines()[-1][:300]


# None means that the term does not apply to the sample.
TermResult = float | Failure | None


class RewardFunctions:
    def __init__(self, specs: Sequence[RewardSpec], timeout: float | None) -> None:
        self._terms = [_Term(spec.load(), spec.target) for spec in specs]
        self._timeout = timeout
        # Keep one event loop, since a client made at import binds to the first loop that uses it.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def one_by_one(self) -> list[bool]:
        """Returns, for each term, whether it is a synchronous function of a single sample."""
        return [term.form == "record" and not term.is_async for term in self._terms]

    def score(self, index: int, group: Sequence[RewardRecord]) -> list[TermResult]:
        term = self._terms[index]
        if term.form == "record":
            calls = [_attempt(term.function, copy.deepcopy(record)) for record in group]
            return [_outcome(result, False) for result in self._finish(calls)]
        as_chats = (
            term.as_chats if term.as_chats is not None else not isinstance(group[0].prompt, str)
        )
        (result,) = self._finish([_attempt(term.call_on_group, group, as_chats)])
        if term.form == "columns" and term.as_chats is None:
            # TRL's functions are written for text or for chats, and do not say which.
            if isinstance(result, TypeError | AttributeError):
                (other,) = self._finish([_attempt(term.call_on_group, group, not as_chats)])
                if not isinstance(other, BaseException):
                    result, as_chats = other, not as_chats
            term.as_chats = None if isinstance(result, BaseException) else as_chats
        if isinstance(result, BaseException | Failure):
            return [_outcome(result, False)] * len(group)
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != len(group):
            detail = f"It returned {result!r:.80} for {len(group)} completions."
            return [Failure("error", f"{detail} Return a list, one number for each.")] * len(group)
        return [_outcome(score, term.form == "columns") for score in result]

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


class _Term:
    """A term is one reward function, with the calling convention that its signature implies."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function = function
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.as_chats: bool | None = None
        signature = inspect.signature(function)
        self._names = list(signature.parameters)
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        first, named = next(iter(self._names), ""), _BATCH_KEYWORDS.intersection(self._names)
        self.form: Form
        if first in _BATCH_KEYWORDS or (self._takes_any and named and first not in _ROW_NAMES):
            self.form = "columns"
        elif _accepts(signature, 1) and not named:
            self.form = "records" if first in ("records", "episodes") else "record"
        elif _accepts(signature, 2) and first not in _TEXT_NAMES:
            self.form = "group"
        else:
            raise ArenoError(f"The reward {name} takes {signature}. Write {_FORMS}.")

    def call_on_group(self, group: Sequence[RewardRecord], as_chats: bool) -> Any:
        # Pass copies, so that a function which edits its row cannot change what the next one sees.
        group = [copy.deepcopy(record) for record in group]
        texts = [record.final_answer for record in group]
        if self.form == "records":
            return self.function(group)
        if self.form == "group":
            return self.function(group[0].source_record, texts)
        columns = [key for key in group[0].source_record if key not in ("prompt", "completion")]
        keywords: dict[str, Any] = {key: [r.source_record[key] for r in group] for key in columns}
        keywords |= {
            "prompts": [as_chat(r.prompt) if as_chats else r.prompt for r in group],
            "completions": [_after_prompt(r) for r in group] if as_chats else texts,
            "completion_ids": [record.response_tokens for record in group],
            "trainer_state": SimpleNamespace(
                global_step=group[0].metadata.get("steps_done", 0),
                max_steps=group[0].metadata.get("total_steps", 0),
            ),
            "log_metric": _ignore,
            "log_extra": _ignore,
        }
        wanted = {key: v for key, v in keywords.items() if self._takes_any or key in self._names}
        return self.function(**wanted)


def _after_prompt(record: RewardRecord) -> list[dict[str, Any]]:
    """Returns the completion's messages. For an agent, that is all after its first request."""
    return record.messages[len(record.trace[0].messages or ()) if record.trace else -1 :]


def _ignore(*_: Any, **__: Any) -> None:
    """Stands in for TRL's logging callbacks."""


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        return error


def _outcome(result: Any, may_abstain: bool) -> TermResult:
    if isinstance(result, Failure):
        return result
    if isinstance(result, BaseException):
        return Failure("error", user_traceback(result), type(result).__name__)
    if result is None:
        return None if may_abstain else Failure("no score", "It gave None.")
    result = result.tolist() if hasattr(result, "tolist") else result
    try:
        score = result.__float__()
    except (AttributeError, TypeError, ValueError, OverflowError):
        return Failure("error", f"It gave {result!r:.80} as a score. Give a number.")
    return float(score) if math.isfinite(score) else Failure("no score", f"It gave {score}.")


def _outside_any_loop(function: Callable[[], Any]) -> Any:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # as in a notebook
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function).result()
    return function()


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True
