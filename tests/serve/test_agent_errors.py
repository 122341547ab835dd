"""An agent's error is told by its type, and shown without our own frames."""

import openai
import pytest

from agents import ModelBehaviorError
from areno_serve.agents.function import CUT_OFF_ERRORS, AgentFunction, AgentTask
from areno_serve.agents.types import AgentContext


class Derived(ModelBehaviorError):
    pass


def raised_from(cause):
    error = RuntimeError("no answer")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "is_cut_off"),
    [
        (openai.LengthFinishReasonError.__new__(openai.LengthFinishReasonError), True),
        (Derived("any words"), True),
        (raised_from(Derived("any words")), True),
        (RuntimeError("the table is incomplete"), False),
    ],
)
def test_a_cut_off_reply_is_known_by_the_errors_type(error, is_cut_off):
    async def run_episode(example, client):
        raise error

    failure = AgentFunction(run_episode)(AgentTask({}, AgentContext("http://127.0.0.1", "k", 1), 0))
    assert (failure.error_type in CUT_OFF_ERRORS) == is_cut_off
    assert "in run_episode" in failure.detail and "areno_serve" not in failure.detail
