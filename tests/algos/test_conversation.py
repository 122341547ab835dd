"""Only the assistant's tokens of a chat are trained, under every published template."""

import re
from itertools import groupby

import pytest
from transformers import AutoTokenizer

from areno.api import ArenoError
from areno.chat.chat import Chat
from areno_algos.encoding import encode_response, encode_text, encode_turns
from helpers import tiny

CALL = {"type": "function", "id": "1", "function": {"name": "wx", "arguments": {"city": "Oslo"}}}
TOOL = {"name": "wx", "description": "SCHEMA", "parameters": {"type": "object", "properties": {}}}
CHAT = [
    {"role": "system", "content": "SYSTEM"},
    {"role": "user", "content": "USER says: It rains."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "wx", "tool_call_id": "1", "content": "RESULT"},
    {"role": "assistant", "content": "It rains."},
    {"role": "user", "content": "USER again"},
    {"role": "assistant", "content": "Goodbye."},
]
END_MARKERS = {
    "qwen": ["<|im_end|>"],
    "mini": ["<|im_end|>"],
    "llam": ["<|eot_id|>", "<|eom_id|>"],
    "gemm": ["<turn|>", "<|tool_response>"],
    "ling": ["<|role_end|>"],
}


def trained(chat, rows):
    spans = (groupby(zip(r.tokens, r.prompt_mask, strict=True), lambda p: p[1]) for r in rows)
    return [chat.decode([t for t, _ in span]) for row in spans for asked, span in row if not asked]


@pytest.mark.parametrize(
    "name",
    "gemma4_31b gemma4_e2b ling2 ling3 llama3_1 llama3_2 minicpmv4_6 qwen2_5 qwen3 "  # noqa: SIM905
    "qwen3_5_nothink qwen3_5_think".split(),
)
def test_only_assistant_turns_and_their_end_markers_are_trained(shared, smollm, name):
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    tokenizer.chat_template = (shared / "chat_templates" / f"{name}.jinja").read_text()
    ends = END_MARKERS[name[:4]]
    markers = re.findall(
        r"<\|\w+\|?>|<\w+\|>|</?(?:think|role|tool_call)>", tokenizer.chat_template
    )
    tokenizer.add_tokens(sorted({*markers, *ends}), special_tokens=True)
    chat = Chat(tokenizer, frozenset(tokenizer.convert_tokens_to_ids(ends)))

    call, answer, farewell = spans = trained(chat, encode_turns(chat, CHAT, [{"function": TOOL}]))
    assert "wx" in call and "Oslo" in call and call.endswith(tuple(ends))
    for span, text in ((answer, "It rains."), (farewell, "Goodbye.")):
        assert re.sub("</?think>", "", span).strip() == text + ends[0]
    assert not re.search("SYSTEM|USER|RESULT|SCHEMA|assistant|ASSISTANT", "".join(spans))


@pytest.fixture
def chat():
    return Chat(tiny.tokenizer(), frozenset({tiny.EOS}))


def test_a_template_that_keeps_its_history_gives_one_row(chat):
    messages = [{"role": role, "content": "yes"} for role in ["user", "assistant"] * 2]
    (row,) = encode_turns(chat, messages)
    assert chat.decode(row.tokens) + "\n" == chat.render(messages, add_generation_prompt=False)
    assert trained(chat, [row]) == ["yes<|end|>"] * 2


def test_plain_rows_get_an_end_marker(chat):
    assert trained(chat, [encode_response(chat, "hi", "yo")]) == ["yo<|end|>"]
    assert trained(chat, [encode_response(chat, "<|turn|>hi", "yo")]) == ["yo<|end|>"]
    assert chat.decode(encode_text(chat, "yo").tokens) == "yo<|end|>"


def test_a_template_that_hides_calls_is_refused(chat):
    with pytest.raises(ArenoError, match="tool calls"):
        encode_turns(chat, CHAT)


def test_a_reply_follows_its_own_prompt_even_if_the_template_rewrites_the_question(chat):
    chat.tokenizer.chat_template = "{{ messages|length }}" + tiny.TEMPLATE
    row = encode_response(chat, "hi", "yo")
    assert chat.decode(row.tokens) == "1<|turn|>user\nhi<|end|>\n<|turn|>assistant\nyo<|end|>"


@pytest.mark.parametrize("written", ["yo<|end|>", "yo<|end|>\n"])
def test_an_end_marker_that_the_author_wrote_is_trained_once(chat, written):
    assert trained(chat, [encode_response(chat, "hi", written)]) == ["yo<|end|>"]


def test_a_template_with_no_end_marker_still_teaches_stopping(chat):
    chat.tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt }}"
    )
    assert trained(chat, [encode_response(chat, "hi", "yo")]) == ["yo<|end|>"]


def test_a_question_about_a_marker_is_not_taken_for_a_rendered_prompt(chat):
    with pytest.warns(UserWarning, match="Kept as plain text"):
        tokens = chat.encode_prompt("what is <|turn|>?")
    assert chat.decode(tokens) == "<|turn|>user\nwhat is ??turn???<|end|>\n<|turn|>assistant\n"
