"""Under every published template, each piece of a chat is trained, shown or named, and the trained
tokens are those that generation would produce."""

import json
import random
import re
from collections import Counter
from itertools import count
from types import SimpleNamespace

import pytest

from areno.api import ArenoError
from areno.chat.chat import Chat
from areno.chat.replies import ReplyReader, Text, opens_reasoning
from areno.chat.tool_parsers import ToolCall, choose_parser
from areno.checkpoint.chat import add_tool_markup
from areno_algos.encoding import encode_turns
from helpers import templates
from helpers.marks import slow

QUICK = {"deepseek_r1_distill", "gemma4_v9", "glm4_7", "gptoss", "llama3_1", "mistral", "qwen3"}
QUICK |= {"qwen3_5_nothink", "smollm2", "smolvlm"}
SCHEMA = {"type": "object", "properties": {"q": {"type": "string", "description": "The query."}}}
TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "D", "parameters": SCHEMA}}
]
READ_ONLY_PARTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}
# These templates cannot show a chat with such a feature, which is refused. docs/data.md lists them.
REFUSED = {
    **dict.fromkeys(("gemma", "mistral_v3"), frozenset({"system"})),
    **dict.fromkeys(("llama3_1", "llama3_2"), frozenset({"parallel calls"})),
    **dict.fromkeys(
        ("gemma4_v5", "gemma4_v10", "diffusion_gemma"), frozenset({"text beside calls"})
    ),
    "gptoss": {"parallel calls", "text beside calls"},
}


class Drawn:
    """Draws a chat in which each piece has a word of its own, as people write it and plainly."""

    def __init__(self, seed, stop, markers):
        self.random, self.numbers = random.Random(seed), count()
        self.written, self.plain, self.replies, self.features = [], [], [], set()
        self.pieces = {}  # maps a word to its kind
        self.stop, self.markers = stop, markers
        if self.chance(0.3):
            self.features.add("system")
            self.add("system", self.word("system"), written_role=self.pick("system", "developer"))
        self.tools = TOOLS if self.chance(0.5) else None
        for turn in reversed(range(self.pick(1, 2, 3))):
            self.add("user", self.word("user", quotes=True))
            if self.tools and self.chance(0.6):
                for call in self.reply(self.pick(1, 1, 1, 2)):
                    self.add("tool", self.word("result"), tool_call_id=call["id"])
            self.reply(0, must_train=not turn)

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, share):
        return self.random.random() < share

    def word(self, kind, quotes=False):
        self.pieces[word := f"W{next(self.numbers)}w"] = kind
        if quotes and self.chance(0.2):
            return f"{word} says {self.stop} aloud"
        return word

    def add(self, role, text, written_role=None, written=None, **fields):
        self.plain.append({"role": role, "content": text, **fields})
        parts = [{"type": "text", self.pick("text", "value"): text}]
        content = parts if text and self.chance(0.3) else text
        self.written.append({**self.plain[-1], "role": written_role or role, "content": content})
        self.written[-1] |= written or {}

    def reply(self, call_count, must_train=False):
        text = self.word("text", quotes=True) if not call_count or self.chance(0.2) else ""
        fields, written = {}, {}
        if text and not call_count and self.markers and self.chance(0.1):
            text = f"The tag {self.markers[0]} opens it, {text}"
        if self.chance(0.4):
            fields["reasoning_content"] = self.word("reasoning")
            if self.chance(0.5):
                written |= {"reasoning_content": None, "thinking": fields["reasoning_content"]}
        calls = [
            {
                "type": "function",
                "id": f"call{next(self.numbers):05}",
                "function": {"name": "look", "arguments": {"q": self.word("argument")}},
            }
            for _ in range(call_count)
        ]
        if calls:
            fields["tool_calls"] = calls
            written["tool_calls"] = [
                call
                | {
                    "function": {
                        "name": "look",
                        "arguments": json.dumps(call["function"]["arguments"]),
                    }
                }
                for call in calls
            ]
            self.features |= {"parallel calls"} if call_count > 1 else set()
            self.features |= {"text beside calls"} if text else set()
        weight = 1 if must_train else self.pick(1, 1, 1, 0, 0.5)
        self.add("assistant", text, written=written | {"weight": weight}, **fields)
        if weight:
            self.replies.append((len(self.plain) - 1, weight))
        return calls


def words_in(text):
    return Counter(re.findall(r"W\d+w", str(text)))


def chat_for(name):
    """Returns the chats for rows without tools and with them, as a run makes them."""
    chats = []
    for has_tools in (False, True):
        tokenizer = templates.tokenizer_for(name)
        if has_tools:
            add_tool_markup(
                SimpleNamespace(tokenizer=tokenizer, side_files={}, side_json=lambda _: {})
            )
        chats.append(Chat(tokenizer, frozenset(templates.stop_ids(tokenizer, name))))
    return chats


def generation_prompt(chat, messages, tools, **options):
    """Returns what `transformers` gives a model to continue."""
    if chat.tokenizer.name_or_path in READ_ONLY_PARTS:
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    return chat.tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, tokenize=False, **options
    )


def check_reply(chat, drawn, index, row, span, notes):
    message, (start, end) = drawn.plain[index], span
    prompt, said = chat.decode(row.tokens[:start]), chat.decode(row.tokens[start:end])
    switched = re.search(r"with (\w+)=true", notes) if "reasoning_content" in message else None
    options = {switched[1]: True} if switched else {}
    assert prompt == generation_prompt(chat, drawn.plain[:index], drawn.tools, **options)
    if f"says {drawn.stop}" not in prompt:
        assert row.tokens[:start] == chat.encode(prompt)

    # Generation ends at the first stop token, so there is exactly one.
    assert [token in chat.eos_ids for token in row.tokens[start:end]].index(True) == end - start - 1
    own, found = words_in(message), words_in(said)
    assert not found - own, "it trains another message's text, or its own twice"
    for word in own - found:
        named = {"reasoning": "the reasoning of a reply,", "text": "beside its tool calls"}
        assert named[drawn.pieces[word]] in notes
    if not (own - found):
        # Muse's template puts a space into a quoted marker.
        assert message["content"] in said.replace("< |", "<|")
    return prompt, said, not own - found


def check_served(chat, message, prompt, said):
    """The server's reader gives back the reply that was trained."""
    parser, markers = choose_parser(chat.template), chat.chat_template.thinking
    calls = [ToolCall(**call["function"]) for call in message.get("tool_calls", ())]
    if (calls and not parser) or ("reasoning_content" in message and not markers):
        return
    markers = None if markers and prompt.rstrip().endswith(markers[1]) else markers
    is_open = bool(markers) and opens_reasoning(prompt, markers)
    reader = ReplyReader(parser, {"look": SCHEMA}, markers, is_open)
    parts = reader.feed(said, last=True)
    thought = "".join(p.text for p in parts if isinstance(p, Text) and p.kind == "reasoning")
    assert thought.strip() == message.get("reasoning_content", ""), prompt + said
    assert [part for part in parts if isinstance(part, ToolCall)] == calls


def is_trained(chats, seed, refused_features):
    template = chats[0].chat_template
    drawn = Drawn(seed, template.stop_after(False), template.thinking)
    notes = []
    chat = chats[bool(drawn.tools)].with_options({}, notes.append)
    try:
        rows = encode_turns(chat, drawn.written, drawn.tools)
    except ArenoError as error:
        assert drawn.features & refused_features, f"seed {seed}: {error}"
        return False
    notes = "\n".join(notes)

    spans = [(row, span) for row in rows for span in templates.trained_spans(row)]
    for (index, weight), (row, span) in zip(drawn.replies, spans, strict=True):
        prompt, said, is_whole = check_reply(chat, drawn, index, row, span, notes)
        assert set(row.advantages[slice(*span)] or [1]) == {weight}
        # After a tool's result, DiffusionGemma's prompt leaves the model to write the header.
        if is_whole and not said.startswith("<|turn>"):
            check_served(chat, drawn.plain[index], prompt, said)
    texts = [words_in(chat.decode(row.tokens)) for row in rows]
    for word, kind in drawn.pieces.items():
        if not any(text[word] for text in texts):
            assert {"reasoning": "reasoning", "text": "text of a reply", "system": "system"}[
                kind
            ] in notes
        assert max(text[word] for text in texts) <= 1 or "Repeated" in notes
    return True


@pytest.mark.parametrize("name", [n if n in QUICK else slow(n) for n in templates.PUBLISHED])
def test_each_piece_is_trained_shown_or_named(name):
    chats = chat_for(name)
    outcomes = {is_trained(chats, seed, REFUSED.get(name, set())) for seed in range(40)}
    assert outcomes == ({True, False} if name in REFUSED else {True})


def test_the_docs_count_the_templates_and_name_those_that_refuse(root):
    text = (root / "docs/data.md").read_text()
    assert f"{len(templates.PUBLISHED)} published templates" in text
    assert f"{len(templates.PUBLISHED) - len(REFUSED)} take every" in text
    assert all(f"`{name}`" in text for name in REFUSED)
