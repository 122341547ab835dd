"""Each of our parsers gives a result or a clear error, whatever it is given."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.parser_targets import TARGETS, caller

SCALARS = st.sampled_from([None, True, 0, -1, 10**30, 0.5, "", "x", "text", "tool", "[", "\ud83d"])
VALUES = (
    SCALARS
    | st.lists(SCALARS, max_size=2)
    | st.dictionaries(st.sampled_from(["type", "role", "name"]), SCALARS)
)


@pytest.fixture(scope="module", autouse=True)
def _close_trials():
    yield
    caller().model.grammar_trials.close()


def with_a_value_replaced(data, value):
    if not (isinstance(value, dict | list) and value) or not data.draw(st.integers(0, 7)):
        return data.draw(VALUES)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = with_a_value_replaced(data, value[key])
    return value


@pytest.mark.parametrize("name", TARGETS)
@settings(max_examples=300)
@given(data=st.data())
def test_a_damaged_input_gives_a_result_or_a_clear_error(name, data):
    target = TARGETS[name]
    text = data.draw(st.sampled_from(target.examples))
    is_json = name in ("tables", "request_bodies") and text.startswith("{")
    if is_json:
        text = json.dumps(with_a_value_replaced(data, json.loads(text)))
    for _ in range(data.draw(st.sampled_from([0, 0, 0, 1] if is_json else range(5)))):
        start = data.draw(st.integers(0, len(text)))
        end = start + data.draw(st.integers(0, 6))
        text = text[:start] + data.draw(st.sampled_from(["", *target.words])) + text[end:]
    target.check(text)
