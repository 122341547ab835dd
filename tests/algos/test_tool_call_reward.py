"""The `tool_call` reward takes the calls that a row expects, and no others."""

import json
import random

import pytest

from areno.api import ArenoError, RewardRecord
from areno.rewards.spec import RewardSpec
from helpers.commands import lines


def score(calls, answer=None, **row):
    made = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    record = RewardRecord(
        prompt="", completion="", tool_calls=made, answer=answer, source_record=row
    )
    return RewardSpec.parse("tool_call").load()(record)


PLAIN = [{"name": "f", "arguments": {"x": 1, "y": ["a"]}}]
BFCL = [{"f": {"x": [1, 2], "unit": ["", "New York"]}}]


@pytest.mark.parametrize(
    ("calls", "answer", "expected"),
    [
        ([("f", {"y": ["a"], "x": 1.0})], PLAIN, 1),
        ([("f", {"y": ["a"], "x": 1})], json.dumps(PLAIN), 1),
        ([("f", {"y": ["a"], "x": True})], PLAIN, 0),
        ([("f", {"y": "a", "x": 1})], PLAIN, 0),
        ([("f", {"x": 1})], PLAIN, 0),
        ([], PLAIN, 0),
        ([], [], 1),
        ([("f", {"x": 1})], [{"type": "tool_use", "name": "f", "input": {"x": 1}}], 1),
        ([("f", {"x": 2})], BFCL, 1),
        ([("f", {"x": 1, "unit": "new york"})], BFCL, 1),
        ([("f", {"x": 1, "other": 1})], BFCL, 0),
        ([("f", {"x": 1})] * 2, BFCL, 0),
        ([("f", {"x": 1}), ("f", {"x": 2})], [*BFCL, {"f": {"x": [1]}}], 1),
    ],
)
def test_calls_match_in_any_order_and_by_value(calls, answer, expected):
    assert score(calls, answer) == expected


def test_a_row_without_calls_is_refused():
    assert score([("f", PLAIN[0]["arguments"])], answers=json.dumps(PLAIN)) == 1
    with pytest.raises(ArenoError, match="no expected tool calls"):
        score([], "Paris")


def test_a_reply_with_calls_as_text_never_means_that_none_is_wanted():
    def row(text):
        return {"answer": text, "messages": [{"role": "assistant", "content": text}]}

    tagged = row(f"<tool_call>\n{json.dumps(PLAIN[0])}\n</tool_call>")
    assert (score([("f", PLAIN[0]["arguments"])], **tagged), score([], **tagged)) == (1, 0)
    assert score([], **row("No tool can do that.")) == 1
    with pytest.raises(ArenoError):
        score([], **row("<function=f>"))


def drawn(accepted, draw):
    """Returns one of the values that BFCL accepts."""
    if isinstance(accepted, list):
        return [drawn(each, draw) for each in accepted]
    if not isinstance(accepted, dict):
        return accepted
    chosen = {key: draw.choice(options) for key, options in accepted.items()}
    return {key: drawn(value, draw) for key, value in chosen.items() if value != ""}


@pytest.mark.parametrize("name", ["simple_python", "parallel"])
def test_each_of_bfcls_accepted_answers_scores_and_a_changed_one_does_not(shared, name):
    draw = random.Random(0)
    for row in lines(shared / f"bfcl/possible_answer/BFCL_v4_{name}.json"):
        calls = [(f, drawn(each, draw)) for call in row["ground_truth"] for f, each in call.items()]
        draw.shuffle(calls)
        assert score(calls, row["ground_truth"]) == 1, row["id"]
        calls[0][1][next(iter(calls[0][1]), "extra")] = "wrong"
        assert score(calls, row["ground_truth"]) == 0, row["id"]


def test_a_row_may_expect_256_calls_and_no_more():
    call = {"name": "f", "arguments": {}}
    assert score([("f", {})] * 256, [call] * 256) == 1
    with pytest.raises(ArenoError, match="over 256 tool calls"):
        score([("f", {})] * 2560, [call] * 2560)
    with pytest.raises(ArenoError, match="no expected tool calls"):
        score([], "[" * 100_000)
