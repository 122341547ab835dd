"""The work on a chat grows no faster than the chat, and its tokens are those of the plain way."""

import pytest

from areno.api import ArenoError
from areno.chat.chat import Chat, TooLong
from areno.chat.replies import ReplyReader
from areno.chat.template import ChatTemplate
from areno.chat.tool_parsers import choose_parser
from areno_algos import encoding
from areno_algos.encoding import encode_turns
from helpers import templates, tiny
from helpers.marks import slow
from helpers.rows import user

pytestmark = pytest.mark.filterwarnings("ignore:Not used")

QUICK = ("qwen3", "qwen2_5", "llama3_1", "gptoss")
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": {}}}
    for name in "gf"
]


def dialogue(replies):
    turns = [
        (user(f"q{n:04}"), {"role": "assistant", "content": "well", "weight": [1, 2, 1, 0][n % 4]})
        for n in range(replies)
    ]
    return [message for turn in turns for message in turn]


def episode(calls):
    """Two requests, each of which takes many reasoned calls."""
    messages = []
    for request in "ab":
        messages.append(user(request))
        for n in range(calls // 2):
            call = {"id": f"call{n:05}", "name": "f", "arguments": {"a": f"{n:04}"}}
            messages.append({"role": "assistant", "reasoning": "hm", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "fine"})
        messages.append({"role": "assistant", "reasoning": "so", "content": "done"})
    return messages


@pytest.fixture
def rendered(monkeypatch):
    """The number of messages in each rendering."""
    sizes, render = [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate, "render", lambda *a, **k: sizes.append(len(a[1])) or render(*a, **k)
    )
    return sizes


def outcome(chat, messages, tools):
    notes = set()
    try:
        return encode_turns(chat.with_options({}, notes.add), messages, tools), notes
    except ArenoError as error:
        return str(error)


@pytest.mark.parametrize("name", [n if n in QUICK else slow(n) for n in templates.PUBLISHED])
def test_turn_by_turn_gives_the_rows_and_notes_of_whole_prompts(name, monkeypatch):
    chat, chats = templates.chat_for(name), [(dialogue(9), None), (episode(8), TOOLS)]
    whole = [outcome(chat, *each) for each in chats]
    monkeypatch.setattr(encoding, "_FEW_REPLIES", 4)
    assert [outcome(chat, *each) for each in chats] == whole


def test_a_template_that_numbers_its_turns_is_not_taken_turn_by_turn():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tiny.TEMPLATE.replace(
        "{{ m.content }}", "{{ loop.index if m.role == 'user' }}{{ m.content }}"
    )
    chat, messages = Chat(tokenizer, frozenset({tiny.EOS})), dialogue(31)
    (row,) = encode_turns(chat, messages)
    assert chat.decode(row.tokens) + "\n" == chat.render(messages, add_generation_prompt=False)


@pytest.mark.parametrize(("name", "make"), [("qwen2_5", dialogue), ("qwen3", episode)])
def test_ten_times_the_replies_take_ten_times_the_rendering(name, make, rendered):
    chat, work = templates.chat_for(name).with_options({}, lambda _: None), []
    for replies in (31, 311):
        rendered.clear()
        encode_turns(chat, make(replies))
        work.append(sum(rendered))
    assert work[1] < 11 * work[0]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_a_chat_far_over_the_limit_costs_the_same_however_long_it_is(name, rendered):
    chat, work = templates.chat_for(name), []
    chat.token_limit = 2000
    for replies in (300, 600):
        rendered.clear()
        with pytest.raises(TooLong):
            encode_turns(chat, dialogue(replies))
        work.append(sum(rendered))
    assert work[0] == work[1] < 600


def test_too_many_contexts_are_refused_before_any_is_rendered(rendered):
    with pytest.raises(ArenoError, match="over 256 replies would each need a context"):
        encode_turns(templates.chat_for("qwen3"), dialogue(400))
    assert max(rendered) < 10


def test_the_checks_of_a_prompt_render_it_twice_however_long_it_is(rendered):
    templates.chat_for("qwen3").encode_prompt([*dialogue(300), user("and?")])
    assert rendered == [601, 601]


@pytest.mark.parametrize("arguments", ["{}", "{"])
@pytest.mark.parametrize("chunk", [7, 10**6])
def test_a_reply_is_text_after_256_tries_at_a_call(arguments, chunk):
    parser, call = (
        choose_parser("", "hermes"),
        '<tool_call>{"name": "f", "arguments": %s}</tool_call>',
    )
    text, reader = (call % arguments) * 256 + (call % "{}") * 2, ReplyReader(parser, {"f": {}})
    parts = [part for i in range(0, len(text), chunk) for part in reader.feed(text[i : i + chunk])]
    said = "".join(getattr(part, "text", "") for part in parts + reader.feed("", last=True))
    assert said.endswith((call % "{}") * 2) and len(reader.call_spans) == 256 * (arguments == "{}")
