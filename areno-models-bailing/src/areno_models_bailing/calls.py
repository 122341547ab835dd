"""This module parses Ling 3.0's tool calls.

Ling 2.0 uses the Hermes format, which areno-models-qwen parses.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from areno.plugin import Schemas, TaggedParser, ToolCall

_HEAD = re.compile(r"<tool_call>\s*([^<\s]+)\s*")
# A value ends only where more markup follows.
_ARGUMENT = re.compile(
    r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|</tool_call>)", re.S
)


class Ling3Calls(TaggedParser):
    call_starts, call_end = ("<tool_call>",), "</tool_call>"
    inner_markers = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"

    def suits(self, template: str) -> bool:
        return "<arg_key>" in template

    def read_call(self, text: str, schemas: Schemas) -> tuple[ToolCall, int]:
        if not (head := _HEAD.match(text)):
            raise ValueError("no name")
        arguments, end = {}, head.end()
        while argument := _ARGUMENT.match(text, end):
            arguments[argument[1]] = self.cast(argument[2], argument[1], schemas.get(head[1], {}))
            end = argument.end()
        if not text.startswith(self.call_end, end):
            raise ValueError("no closing tag")
        return ToolCall(head[1], arguments), end + len(self.call_end)

    def call_grammar(
        self,
        name: str,
        schema: Mapping[str, Any],
        literal: Callable[[str], str],
        value: Callable[[Mapping[str, Any]], str],
    ) -> str:
        arguments = self.arguments_grammar(
            schema,
            lambda key: (f"<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>"),
            literal,
            value,
        )
        return " ".join([literal(f"<tool_call>{name}\n"), arguments, literal("\n</tool_call>")])


LING3_CALLS = Ling3Calls()
