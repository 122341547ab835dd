"""A reply gives the same reasoning and tool calls, whole or in pieces."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.replies import read, splits

THINKING = ("<think>", "</think>")


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def test_a_closing_tag_in_a_string_is_only_text():
    written = {"text": "a </tool_call> b <tool_call>"}
    text = f"<think>\nHm.\n</think>\n\nOn it.\n{call('f', json.dumps(written))}\n{call('g', {})}"
    for pieces in splits(text):
        assert read(pieces) == ("Hm.", "On it.", [("f", written), ("g", {})])


@pytest.mark.parametrize(
    "bad",
    [
        *(call("f", a) for a in ('{"x": 1,', "[1]", "null", '{"x": NaN}', "[" * 5000)),
        call("h", {}),
        call("f", {}).replace("arguments", "args"),
        call("f", '{"a": "\\ud83d"}'),
    ],
    ids=range(8),
)
def test_a_bad_call_stays_text_and_spoils_no_other(bad):
    for pieces in splits(f"{bad}\n{call('g', {})}")[:200]:
        assert read(pieces) == ("", bad, [("g", {})])


FRAGMENTS = [
    *THINKING,
    "<tool_call>",
    "</tool_call>",
    "<tool",
    " ",
    "\n",
    "x",
    '"',
    "{",
    "}",
    ";",
    call("f", {}),
    '{"name": "f"}',
    '{"name": "h"}',
]


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join),
    st.sampled_from(["hermes", "llama"]),
    st.booleans(),
)
def test_no_split_changes_a_reply_and_plain_text_is_untouched(text, parser, is_thinking):
    whole = read([text], parser, is_thinking=is_thinking)
    for pieces in splits(text):
        assert read(pieces, parser, is_thinking=is_thinking) == whole
    if not (whole[2] or is_thinking or "<think>" in text):
        assert whole[1] == text


def test_texts_around_a_call_stay_apart():
    for pieces in splits(f"A\n{call('f', {})}\nB\n"):
        assert read(pieces) == ("", "A\nB", [("f", {})])
