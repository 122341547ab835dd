"""Calls the user's `run_episode` or `run_agent`, inside the agent's process."""

import asyncio
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from areno.internal import load_function, user_traceback
from areno.plugin import ArenoError, Failure
from areno_serve.agents.types import AgentBatch, AgentContext, claims_in

# These are what `openai`, the OpenAI Agents SDK and Instructor raise at a reply that was cut off.
CUT_OFF_ERRORS = {"LengthFinishReasonError", "ModelBehaviorError", "IncompleteOutputException"}


@dataclass(frozen=True)
class AgentTask:
    work: dict[str, Any] | AgentBatch  # one example, or a batch for `run_agent`
    context: AgentContext
    seed: int


class AgentFunction:
    def __init__(self, target: str | Callable[..., Any]) -> None:
        names = "run_episode", "run_agent"
        self._function = target if callable(target) else load_function(target, names, "agent file")
        signature = inspect.signature(self._function)
        try:
            signature.bind(None, None)
        except TypeError as error:
            raise ArenoError(
                f"The agent takes {signature}. Write run_episode(example, client), or "
                "run_agent(ctx, batch)."
            ) from error
        name, parameters = getattr(self._function, "__name__", ""), list(signature.parameters)
        self.takes_batch = name == "run_agent" or parameters[1:2] == ["batch"]
        self._is_async = any(
            map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__))
        )
        from areno_serve.agents.clients import new_client  # only an agent's process needs `openai`

        self._new_client = new_client

    def __call__(self, task: AgentTask) -> Any:
        """Runs the agent, and returns its rewards, the turns that it claims, or a `Failure`."""
        try:
            if isinstance(task.work, AgentBatch):
                return claims_in(_finished(self._function(task.context, task.work)))
            client = self._new_client(task.context.base_url, task.context.api_key, self._is_async)
            return _rewards(_finished(self._function(task.work, client)))
        except BaseException as error:
            detail = f"The agent failed:\n{user_traceback(error, __file__)}"
            return Failure("agent error", detail, _error_type(error))


def _error_type(error: BaseException) -> str:
    """Names the error's type, or the cut-off error that it derives from or was raised from."""
    types = (kind for each in (error, error.__cause__) for kind in type(each).__mro__)
    return next((k.__name__ for k in types if k.__name__ in CUT_OFF_ERRORS), type(error).__name__)


def _finished(result: Any) -> Any:
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _rewards(result: Any) -> float | list[float] | Failure | None:
    result = result.tolist() if hasattr(result, "tolist") else result
    is_list = isinstance(result, list | tuple)
    if result is None:
        return None
    if not all(hasattr(each, "__float__") for each in (result if is_list else [result])):
        raise ArenoError(
            f"It returned {result!r:.80}. Return a number, one for each turn, or None."
        )
    numbers = [*map(float, result if is_list else [result])]
    if not all(map(math.isfinite, numbers)):
        return Failure("no score", f"The agent returned {result}.")
    return numbers if is_list else numbers[0]
