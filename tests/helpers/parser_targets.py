"""Each target feeds any text to one of our parsers, which must give a result or a clear error.

The property tests draw the texts from a target's words, and tests/scripts/fuzz.py mutates them.
"""

import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from areno.base.errors import ArenoError
from areno.chat.chat import Chat
from areno.chat.tool_parsers import ToolCall, choose_parser
from areno.data.layouts import ColumnMapper
from areno.data.locate import open_rows
from areno.data.scan import Scan
from areno.plugins.registry import installed
from areno.rewards.spec import RewardSpec
from areno_serve.errors import ApiError
from areno_serve.http.app import _ROUTES
from areno_serve.http.callers import Caller
from areno_serve.http.model import Model
from helpers import tiny
from helpers.replies import read

PROPERTIES = {"s": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": ["object", "null"]}}
SCHEMAS = {"f": {"type": "object", "properties": PROPERTIES}}


@cache
def parsers():
    return [choose_parser("", name) for name in installed().names("tool_parsers")]


def tool_calls(text):
    for parser in parsers():
        for start in parser.call_starts:
            with suppress(ValueError):
                call, length = parser.read_call(start + text, SCHEMAS)
                assert isinstance(call, ToolCall) and 0 < length <= len(start + text)
                json.dumps(call.arguments, ensure_ascii=False, allow_nan=False).encode()


def replies(text):
    for parser in parsers():
        for is_thinking in (False, True):
            pieces = [text[start : start + 3] for start in range(0, len(text), 3)]
            assert read([text], parser, SCHEMAS, is_thinking) == read(
                pieces, parser, SCHEMAS, is_thinking
            )


@cache
def scratch():
    return tempfile.TemporaryDirectory()


def tables(text):
    for name in ("rows.csv", "rows.tsv", "rows.jsonl"):
        (path := Path(scratch().name, name)).write_bytes(text.encode())
        with suppress(ArenoError):
            rows = open_rows(str(path))
            Scan(rows, ColumnMapper(), len)
            for index in range(len(rows)):
                with suppress(ArenoError):
                    ColumnMapper()(rows[index])


def reward_specs(text):
    with suppress(ArenoError):
        spec = RewardSpec.parse(text)
        assert RewardSpec.parse(str(spec)) == spec and isinstance(spec.name, str)
        spec.relative_to(Path("folder"))


@cache
def caller():
    chat = Chat(tiny.byte_tokenizer(), frozenset({0}))
    service = SimpleNamespace(vocab_size=272, longest_sequence=2048)
    return Caller(Model("m", service, chat, choose_parser(chat.template)), 8)


def request_bodies(text):
    for route in _ROUTES.values():
        try:
            route(text.encode(), caller())
        except ApiError as error:
            assert error.status == 400 and json.dumps(error.body())


@dataclass(frozen=True)
class Target:
    check: Callable[[str], None]
    examples: list[str]  # whole inputs that parse
    words: list[str]


JSON_WORDS = [*'{}[],:"\\', "null", "true", "-1", "1e999", '"x"', "{}", "[]", "\\ud83d", "\n", " "]
CALLS = [
    '<tool_call>\n{"name": "f", "arguments": {"s": "a", "n": 1}}\n</tool_call>',
    "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
    '<tool_call>f\n<arg_key>o</arg_key>\n<arg_value>{"a": [1]}</arg_value>\n</tool_call>',
    '<|tool_call>call:f{s:<|"|>a<|"|>,o:{a:[1,true]}}<tool_call|>',
    '<|python_tag|>{"name": "f", "parameters": {}}; {"name": "f"}',
]
MARKUP = [
    *JSON_WORDS,
    "<think>",
    "</think>",
    "<|channel>thought\n",
    "<channel|>",
    '<|"|>',
    "<",
    "é",
]
CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "q"}]},
    {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "r"},
]
FUNCTION = {"name": "f", "parameters": SCHEMAS["f"], "strict": True}
BODIES = [
    {
        "system": [{"type": "text", "text": "s"}],
        "messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]}],
        "tools": [{"name": "f", "input_schema": SCHEMAS["f"]}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled"},
    },
    {"messages": CHAT, "tools": [{"function": FUNCTION}], "tool_choice": "required", "n": 2},
    {
        "messages": CHAT[:1],
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMAS["f"]}},
    },
    {
        "messages": CHAT[:1],
        "chat_template_kwargs": {"a": 1},
        "continue_final_message": True,
        "stop": ["a"],
    },
    {
        "prompt": [[1, 2]],
        "echo": True,
        "logprobs": 1,
        "logit_bias": {"3": 1},
        "stop_token_ids": [1],
    },
    {
        "input": [{"type": "function_call", "name": "f", "call_id": "1"}, {"type": "reasoning"}],
        "text": {},
    },
    {
        "input": [
            {"type": "additional_tools", "tools": [{"type": "custom", "name": "e", "format": {}}]},
            {"type": "custom_tool_call", "name": "e", "namespace": "n", "input": "x"},
            {"type": "tool_search_output", "tools": [FUNCTION]},
            {"type": "agent_message", "content": [{"type": "input_text", "text": "q"}]},
            {"type": "configuration_update", "tools": {"add": [{"reference": {"type": "custom"}}]}},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"name": "f"}]}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "n"}]},
    },
]
TARGETS = {
    "tool_calls": Target(tool_calls, [call.partition(">")[2] for call in CALLS], MARKUP),
    "replies": Target(replies, [f"<think>hm</think>ok {call}" for call in CALLS], MARKUP),
    "tables": Target(
        tables,
        [
            'sep=;\nTitle\nprompt;answer\n"a;\n""b""";1\n',
            "question\thistory\tmessages\nq\t[['a', 'b']]\t[{'from': 'human', 'value': 'q'}]\n",
            json.dumps({"messages": CHAT, "tools": [FUNCTION], "system": "s", "rejected": "r"}),
        ],
        [*JSON_WORDS, *";\t|\r\0\ufeff", "prompt", "tools", "system"],
    ),
    "reward_specs": Target(
        reward_specs,
        ["-0.5*a/b.py:f=x", "regex=a*b", "~\0.py"],
        [*"*=:./~-e1 \n\0", ".py", "1e999"],
    ),
    "request_bodies": Target(request_bodies, [*map(json.dumps, BODIES)], JSON_WORDS),
}
