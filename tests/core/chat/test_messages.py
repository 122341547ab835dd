"""Every tool's way of writing a chat is read as the same chat."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from areno.api import ArenoError
from areno.chat.messages import read_chat
from areno.data.layouts import ColumnMapper
from helpers.rows import reply, user

ARGUMENTS = {"city": "Oslo"}
FUNCTION = {"name": "wx", "arguments": ARGUMENTS}
AS_TEXT = {"name": "wx", "arguments": json.dumps(ARGUMENTS)}
SCHEMA = {"type": "object", "properties": {}}
TOOL = {"name": "wx", "parameters": SCHEMA}
EXPECTED = [
    {"role": "system", "content": "S"},
    user("Q"),
    reply("T")
    | {"reasoning_content": "R", "tool_calls": [{"type": "function", "function": FUNCTION}]},
    {"role": "tool", "content": "rain"},
    reply("A"),
]


def parts(kind, key, text):
    return [{"type": kind, key: text}]


FORMS = {
    "OpenAI": {
        "tools": [{"type": "function", "function": TOOL}],
        "messages": [
            {"role": "developer", "content": parts("text", "text", "S")},
            user("Q") | {"tool_calls": None},
            reply("T") | {"reasoning": "R", "tool_calls": [{"id": "1", "function": AS_TEXT}]},
            {"role": "tool", "tool_call_id": "1", "content": "rain"},
            reply("A") | {"weight": 1, "refusal": None, "annotations": []},
        ],
    },
    "older OpenAI": {
        "functions": [TOOL],
        "messages": [
            {"role": "system", "content": "S"},
            user("Q"),
            reply("T") | {"thinking": "R", "function_call": AS_TEXT},
            {"role": "function", "name": "wx", "content": "rain"},
            reply("A"),
        ],
    },
    "Responses": {
        "tools": [{"type": "function", **TOOL}],
        "system_prompt": "S",
        "messages": [
            {"type": "message", "role": "user", "content": parts("input_text", "text", "Q")},
            {"type": "reasoning", "summary": parts("summary_text", "text", "R")},
            {"type": "message", "role": "assistant", "content": parts("output_text", "text", "T")},
            {"type": "function_call", "call_id": "1", **AS_TEXT},
            {"type": "function_call_output", "call_id": "1", "output": "rain"},
            reply("A"),
        ],
    },
    "Anthropic": {
        "tools": [{"name": "wx", "input_schema": SCHEMA}],
        "system": [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            user("Q"),
            reply(
                [
                    {"type": "thinking", "thinking": "R", "signature": "x"},
                    {"type": "text", "text": "T"},
                    {"type": "tool_use", "id": "1", "name": "wx", "input": ARGUMENTS},
                ]
            ),
            user(
                [
                    {
                        "type": "tool_result",
                        "tool_use_id": "1",
                        "content": parts("text", "text", "rain"),
                    }
                ]
            ),
            reply(parts("text", "text", "A")),
        ],
    },
    "ShareGPT": {
        "tools": json.dumps([TOOL]),
        "conversations": [
            {"from": "system", "value": "S"},
            {"from": "Human", "value": "Q", "weight": 0.0},
            {"from": "gpt", "value": "T", "reasoning_content": "R", "weight": None},
            {"from": "function_call", "value": json.dumps(FUNCTION)},
            {"from": "observation", "value": "rain"},
            {"from": "gpt", "value": "A"},
        ],
    },
    "LLaMA-Factory": {
        "tools": json.dumps(TOOL),
        "system": "S",
        "messages": [
            user(parts("text", "value", "Q")) | {"loss_weight": 0.0},
            reply(
                parts("reasoning", "value", "R")
                + parts("text", "value", "T")
                + parts("tool_call", "value", json.dumps(FUNCTION))
            ),
            {"role": "tool", "content": parts("text", "value", "rain")},
            reply(parts("text", "value", "A")) | {"loss_weight": 1.0},
        ],
    },
    "ms-swift, as pandas saves it": {
        "tools": repr([TOOL]),
        "messages": repr(
            [
                {"role": "system", "content": "S"},
                user("Q"),
                reply("T") | {"reasoning_content": "R", "loss": True},
                {"role": "tool_call", "content": json.dumps(FUNCTION)},
                {"role": "tool_response", "content": "rain"},
                reply("A") | {"train": True},
            ]
        ),
    },
}


def without_ids(message):
    for call in message.get("tool_calls", ()):
        call.pop("id", None)
    return {key: value for key, value in message.items() if key not in ("tool_call_id", "name")}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_chat_and_tools(form):
    row = ColumnMapper()(FORMS[form])
    assert read_chat(row["messages"]) == row["messages"]
    assert [*map(without_ids, row["messages"])] == EXPECTED
    assert row["tools"] == [{"type": "function", "function": TOOL}]


@pytest.mark.parametrize(
    ("fields", "weight"),
    [({"weight": 0}, 0), ({"training": False}, 0), ({"loss": True, "loss_scale": 2}, 2)],
)
def test_a_weight_is_read_under_any_of_its_names(fields, weight):
    assert read_chat([reply("a") | fields]) == [reply("a") | {"weight": weight}]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (user([{"type": "input_audio"}]), "'input_audio' is not supported"),
        (reply("a") | {"train_detail": [{"begin_offset": 0}]}, "only whole ones"),
        (reply([{"text": "a", "train": True}, {"text": "b", "train": False}]), "different weights"),
        (reply("a") | {"weight": -1}, "Give true, false or a number"),
        (reply({"value": 3, "unit": "kg"}), "must be text or typed parts"),
        (reply("") | {"tool_calls": [{"name": "f", "kwargs": {"x": 1}}]}, "under 'kwargs'"),
        ({"content": "a"}, "needs a 'role'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(message, words):
    with pytest.raises(ArenoError, match=words):
        read_chat([message])


def test_results_follow_the_order_of_their_calls():
    calls = reply("") | {"tool_calls": [FUNCTION | {"id": name} for name in "ab"]}
    results = [
        {"role": "tool", "tool_call_id": "b", "content": []},
        {"role": "tool", "tool_call_id": "a", "content": "1"},
    ]
    assert [message["content"] for message in read_chat([calls, *results])] == ["", "1", "[]"]


def test_cited_parts_are_one_sentence_and_a_thought_is_reasoning():
    cited = [
        {"text": "hm", "thought": True},
        {"text": "It "},
        {"type": "text", "text": "is", "citations": [{}]},
    ]
    assert read_chat([reply(cited)]) == [reply("It is") | {"reasoning_content": "hm"}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": '[{"from": "Alice", "subject": "Hi"}]'},
        {"response": json.dumps([reply("a"), user("b")])},
        {"function": "[1, 2].map(f)"},
    ],
)
def test_text_that_only_resembles_a_chat_or_tools_stays_text(row):
    assert ColumnMapper()(row).items() >= row.items()


WORDS = st.sampled_from(
    "role content type text value from tool_calls function name arguments weight user assistant "  # noqa: SIM905
    "tool tool_call tool_use tool_result thinking reasoning image source function_call {}".split()
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)


@given(
    st.lists(
        st.builds(
            lambda r, c, d: {"role": r, "content": c} | d,
            WORDS,
            VALUES,
            st.dictionaries(WORDS, VALUES, max_size=3),
        ),
        max_size=3,
    )
)
def test_anything_is_read_or_refused_and_reading_again_changes_nothing(written):
    before = json.dumps(written)
    try:
        chat = read_chat(written)
    except ArenoError:
        return
    assert read_chat(chat) == chat and json.dumps(written) == before
