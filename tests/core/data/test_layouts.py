"""The usual layouts of columns map to prompts, responses and chats."""

import json
from pathlib import Path

import pytest

from areno.base.errors import ArenoError
from areno.data.layouts import ColumnMapper
from helpers.commands import areno
from helpers.rows import SHAREGPT, reply, user
from helpers.templates import FAULTS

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


def test_a_loaders_single_messages_are_refused(project, ckpt):
    Path("loader.py").write_text("def f(path, default_loader, **_): return default_loader(path)")
    rows = f"--dataset-path {FAULTS}/oasst_messages.jsonl --dataset-loader-fn loader.py:f"
    result = areno(f"train --algo sft --dry-run --ckpt {ckpt} {rows}")
    assert result.exit_code == 1
    assert "a single message" in result.output and "'messages' list" in result.output


@pytest.mark.parametrize(
    "written",
    [
        {"role": "user", "text": "t"},
        {"Role": "Assistant ", "Text": "t"},
        {"role": "user", "content": "t"},
        {"from": "gpt", "value": "t"},
        {"sender": "customer", "text": "t", "prompt": None},
        {"conversation_id": 3, "speaker": "Ann", "text": "t"},
        {"dialog_id": 3, "speaker": 0, "text": "t"},
        {"message_id": "a", "parent_id": None, "text": "t"},
        {"message_tree_id": "a", "prompt": {"role": "prompter", "text": "t", "replies": []}},
    ],
)
def test_a_single_message_or_a_tree_of_them_is_refused(written):
    with pytest.raises(ArenoError, match="not a whole chat"):
        ColumnMapper()(written)


@pytest.mark.parametrize(
    ("keys", "written"),
    [
        ({}, {"role": "developer", "text": "t"}),
        ({}, {"speaker": "Ann", "text": "t"}),
        ({}, {"id": 2, "parent_id": 1, "text": "t"}),
        ({}, {"role": "user", "prompt": "q", "text": "t"}),
        ({"prompt": "text"}, {"role": "user", "text": "t"}),
        ({"text": "text"}, {"role": "user", "text": "t"}),
    ],
)
def test_a_text_that_is_no_message_or_that_the_user_named_is_read(keys, written):
    assert ColumnMapper(keys)(written)["text"] == "t"
