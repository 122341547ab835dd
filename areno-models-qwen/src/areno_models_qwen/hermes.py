"""Parses the tool calls of Qwen2.5 and Qwen3: JSON between <tool_call> tags."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from areno.plugin import Schemas, ToolCall, ToolParser, json_call, read_json

_START = "<tool_call>"
_OTHERS = re.compile("<function=|<arg_key>")  # formats that open with the same tag


class Hermes(ToolParser):
    call_starts, call_end = (_START,), "</tool_call>"

    def suits(self, template: str) -> bool:
        return (
            _START in template
            and '"arguments' in template.replace("\\", "")
            and not _OTHERS.search(template)
        )

    def read_call(self, text: str, schemas: Schemas) -> tuple[ToolCall, int]:
        # The JSON parser finds the end, so a closing tag inside a string is only text.
        value, end = read_json(text, len(_START))
        rest = text[end:].lstrip()
        if not rest.startswith(self.call_end):
            raise ValueError("no closing tag")
        return json_call(value), len(text) - len(rest) + len(self.call_end)

    def call_grammar(
        self,
        name: str,
        schema: Mapping[str, Any],
        literal: Callable[[str], str],
        value: Callable[[Mapping[str, Any]], str],
    ) -> str:
        head = f'{_START}\n{{"name": {json.dumps(name)}, "arguments": '
        return " ".join([literal(head), value(schema), literal(f"}}\n{self.call_end}")])


HERMES = Hermes()
