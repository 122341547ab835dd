"""Reading reasoning and tool calls out of replies, whole and in pieces."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from areno.batch.tokens import shared_length
from areno.chat.chat import Chat
from areno.chat.replies import ReplyReader, Text
from areno.chat.tool_parsers import ToolCall, choose_parser
from commands import lines

THINKING = ("<think>", "</think>")


def read(pieces, parser="hermes", names=("f", "g"), is_thinking=False):
    parser = choose_parser("", parser) if isinstance(parser, str) else parser
    schemas = names if isinstance(names, dict) else {name: {} for name in names}
    reader = ReplyReader(parser, schemas, parser.thinking, is_thinking)
    parts = [part for piece in pieces for part in reader.feed(piece)] + reader.feed("", last=True)
    texts = (
        "".join(p.text for p in parts if isinstance(p, Text) and p.kind == kind)
        for kind in ("reasoning", "content")
    )
    return *texts, [(part.name, part.arguments) for part in parts if isinstance(part, ToolCall)]


def splits(text, first=1, stride=1):
    """Whole, cut at every point, and cut once."""
    return [[text], list(text), *([text[:i], text[i:]] for i in range(first, len(text), stride))]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def test_p11_a_closing_tag_in_a_string_is_only_text():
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
def test_p12_a_bad_call_stays_text_and_spoils_no_other(bad):
    for pieces in splits(f"{bad}\n{call('g', {})}")[:200]:
        assert read(pieces) == ("", bad, [("g", {})])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '<|python_tag|>{"name": "f", "parameters": {}}; {"name": "g", "parameters": {}}',
            ("", [("f", {}), ("g", {})]),
        ),
        ('Say {"name": "f", "parameters": {}}', None),
        ('{"city": {"name": "f"}}', None),
    ],
)
def test_llama_calls_open_the_reply(text, expected):
    for pieces in splits(text):
        assert read(pieces, "llama")[1:] == (expected or (text, []))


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


def bfcl_value(value):
    """An answer lists the accepted values of each argument, with "" for leaving it out."""
    if isinstance(value, dict):
        accepted = {key: each if isinstance(each, list) else [each] for key, each in value.items()}
        return {
            key: bfcl_value(each[0]) for key, each in accepted.items() if each and each[0] != ""
        }
    return [*map(bfcl_value, value)] if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("template", "parser"),
    [
        ("qwen2_5", "Hermes"),
        ("qwen3", "Hermes"),
        ("ling2", "Hermes"),
        ("llama3_1", "LlamaTools"),
        ("llama3_2", "LlamaTools"),
        ("qwen3_5_nothink", "QwenXml"),
        ("minicpmv4_6", "QwenXml"),
        ("ling3", "Ling3Calls"),
        ("gemma4_e2b", "Gemma4Calls"),
    ],
)
def test_every_bfcl_answer_parses_back(shared, template, parser):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = (shared / f"chat_templates/{template}.jinja").read_text()
    chat, found = Chat(tokenizer), choose_parser(tokenizer.chat_template)
    assert type(found).__name__ == parser
    checked = 0
    for name in ("BFCL_v4_simple_python.json", "BFCL_v4_parallel.json"):
        answers = lines(shared / "bfcl/possible_answer" / name)
        for task, answer in zip(lines(shared / "bfcl" / name), answers, strict=True):
            calls = [(n, bfcl_value(a)) for each in answer["ground_truth"] for n, a in each.items()]
            tools = [{"type": "function", "function": function} for function in task["function"]]
            schemas = {function["name"]: function["parameters"] for function in task["function"]}
            for turn in [calls] if found.call_separator is not None else [[each] for each in calls]:
                written = [
                    {"type": "function", "function": {"name": n, "arguments": a}} for n, a in turn
                ]
                asked = task["question"][0]
                prompt = chat.render(asked, tools)
                whole = chat.render(
                    [*asked, {"role": "assistant", "content": "", "tool_calls": written}],
                    tools,
                    add_generation_prompt=False,
                )
                reply = whole[shared_length(prompt, whole) :].rpartition("<|")[0]
                is_thinking = prompt.rstrip().endswith("<think>")
                for pieces in splits(reply, 1 + checked % 16, 16):
                    assert read(pieces, found, schemas, is_thinking) == ("", "", turn)
            checked += 1
    assert checked == 600


def test_texts_around_a_call_stay_apart():
    for pieces in splits(f"A\n{call('f', {})}\nB\n"):
        assert read(pieces) == ("", "A\nB", [("f", {})])
