"""The usual layouts of columns map to prompts, responses and chats."""

import json

import pytest

from areno.data.layouts import ColumnMapper
from helpers.rows import SHAREGPT, reply, user

CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": "01"}}}
TOOL_CHAT = [user("q"), reply("") | {"tool_calls": [CALL]}, {"role": "tool", "content": "r"}]


@pytest.mark.parametrize(
    ("keys", "written", "expected"),
    [
        (
            {},
            {" Question": "q", "ANSWER": 7, "Level": 1},
            {"prompt": "q", "answer": 7, "level": 1, "Level": 1},
        ),
        ({}, {"prompt": "q", "completion": "a"}, {"response": "a"}),
        (
            {},
            {"instruction": "i", "input": "x", "output": "a"},
            {"prompt": "i\n\nx", "response": "a"},
        ),
        (
            {},
            {"instruction": "i", "input": "", "history": [["h", "b"]], "system": "s"},
            {"prompt": [{"role": "system", "content": "s"}, user("h"), reply("b"), user("i")]},
        ),
        (
            {},
            {"messages": json.dumps([user("q"), reply("a")])},
            {"prompt": [user("q")], "answer": "a"},
        ),
        ({}, {"messages": [user("q") | {"tool_calls": None}]}, {"prompt": [user("q")]}),
        (
            {},
            {"conversations": SHAREGPT, "tools": '[{"name": "f"}]'},
            {
                "messages": [*TOOL_CHAT, reply("a")],
                "tools": [{"type": "function", "function": {"name": "f"}}],
            },
        ),
        (
            {},
            {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[3]},
            {"prompt": [user("q")], "chosen": [reply("a")]},
        ),
        (
            {"prompt": "text", "answer": "Label"},
            {"text": "q", "label": 0, "question": "no"},
            {"prompt": "q", "answer": 0},
        ),
    ],
)
def test_each_column_layout_maps_to_the_standard_keys(keys, written, expected):
    row = ColumnMapper(keys)(written)
    assert {key: row.get(key) for key in expected} == expected


def test_a_named_column_beats_the_usual_ones():
    written = {"messages": [user("m"), reply("old")], "prompt": "p", "new": "n", "solutions": 1}
    assert "messages" not in ColumnMapper({"response": "new"})(written)
    assert not {"messages", "prompt"} & ColumnMapper({"text": "new"})(written).keys()
    assert ColumnMapper({"answer": "new"})(written)["solutions"] == "n"
    assert ColumnMapper({"messages": "messages"})(written)["prompt"] == [user("m")]
