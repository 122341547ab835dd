"""Parses Llama 3's tool calls, in which the whole reply is one JSON object."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from areno.plugin import Schemas, ToolCall, ToolParser, json_call, read_json

_TAG = "<|python_tag|>"


class LlamaTools(ToolParser):
    # The template shows one call a turn, but models also join several with semicolons.
    call_starts, call_end = ("{", _TAG, ";"), "}"
    calls_come_first = True
    call_separator = None

    def suits(self, template: str) -> bool:
        return "<|start_header_id|>ipython" in template

    def read_call(self, text: str, schemas: Schemas) -> tuple[ToolCall, int]:
        value, end = read_json(text, len(_TAG) if text.startswith(_TAG) else text.startswith(";"))
        return json_call(value), end

    def call_grammar(
        self,
        name: str,
        schema: Mapping[str, Any],
        literal: Callable[[str], str],
        value: Callable[[Mapping[str, Any]], str],
    ) -> str:
        head = f'{{"name": {json.dumps(name)}, "parameters": '
        return " ".join([literal(head), value(schema), literal("}")])


LLAMA_TOOLS = LlamaTools()
