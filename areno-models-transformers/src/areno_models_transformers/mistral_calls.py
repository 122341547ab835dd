"""Parses Mistral's tool calls, which have a present form and an older one."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from areno.plugin import Schemas, ToolCall, ToolParser, json_call, read_json

_START, _ARGUMENTS = "[TOOL_CALLS]", "[ARGS]"
_HEAD = re.compile(r"\[TOOL_CALLS\]\s*([^\s\[{]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")
_BEFORE_ITEM = re.compile(r"\[TOOL_CALLS\]\s*\[|,")


class MistralCalls(ToolParser):
    """Each call is a marker, a name, another marker and the arguments."""

    call_starts, call_end = (_START,), "}"
    thinking, call_separator = ("[THINK]", "[/THINK]"), ""
    inner_markers = _ARGUMENTS, "[CALL_ID]"

    def suits(self, template: str) -> bool:
        return _START in template and _ARGUMENTS in template

    def read_call(self, text: str, schemas: Schemas) -> tuple[ToolCall, int]:
        if not (head := _HEAD.match(text)):
            raise ValueError("no name")
        arguments, end = read_json(text, head.end())
        return json_call({"name": head[1], "arguments": arguments}), end

    def call_grammar(
        self,
        name: str,
        schema: Mapping[str, Any],
        literal: Callable[[str], str],
        value: Callable[[Mapping[str, Any]], str],
    ) -> str:
        return f"{literal(_START + name + _ARGUMENTS)} {value(schema)}"


class MistralListedCalls(ToolParser):
    """Mistral 7B v0.3 and NeMo write one marker, and then a JSON list of calls."""

    call_starts, call_end = (_START,), "}"
    call_separator, around_calls = ", ", (f"{_START}[", "]")

    def suits(self, template: str) -> bool:
        return _START in template and _ARGUMENTS not in template

    def read_call(self, text: str, schemas: Schemas) -> tuple[ToolCall, int]:
        if not (before := _BEFORE_ITEM.match(text)):
            raise ValueError("no list")
        item, end = read_json(text, before.end())
        return json_call(item), end

    def call_grammar(
        self,
        name: str,
        schema: Mapping[str, Any],
        literal: Callable[[str], str],
        value: Callable[[Mapping[str, Any]], str],
    ) -> str:
        head = f'{{"name": {json.dumps(name)}, "arguments": '
        return " ".join([literal(head), value(schema), literal("}")])


MISTRAL, MISTRAL_LISTED = MistralCalls(), MistralListedCalls()
