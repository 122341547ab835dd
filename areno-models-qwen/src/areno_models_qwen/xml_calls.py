"""Parses the tool calls of Qwen3.5 and MiniCPM-V.

Their format has a tag for the function, and a tag for each argument.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from areno.plugin import Schemas, TaggedParser, ToolCall

_HEAD = re.compile(r"<tool_call>\s*<function=([^>\n]+)>\s*")
# A value loses only the template's own line breaks, and ends only where more markup follows.
_ARGUMENT = re.compile(
    r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|</function>)", re.S
)
_TAIL = re.compile(r"</function>\s*</tool_call>")


class QwenXml(TaggedParser):
    call_starts, call_end = ("<tool_call>",), "</tool_call>"

    def suits(self, template: str) -> bool:
        return "<function=" in template and "<parameter=" in template

    def read_call(self, text: str, schemas: Schemas) -> tuple[ToolCall, int]:
        if not (head := _HEAD.match(text)):
            raise ValueError("no function")
        arguments, end = {}, head.end()
        while argument := _ARGUMENT.match(text, end):
            arguments[argument[1]] = self.cast(argument[2], argument[1], schemas.get(head[1], {}))
            end = argument.end()
        if not (tail := _TAIL.match(text, end)):
            raise ValueError("no closing tags")
        return ToolCall(head[1], arguments), tail.end()

    def call_grammar(
        self,
        name: str,
        schema: Mapping[str, Any],
        literal: Callable[[str], str],
        value: Callable[[Mapping[str, Any]], str],
    ) -> str:
        arguments = self.arguments_grammar(
            schema, lambda key: (f"<parameter={key}>\n", "\n</parameter>\n"), literal, value
        )
        head, tail = f"<tool_call>\n<function={name}>\n", "</function>\n</tool_call>"
        return " ".join([literal(head), arguments, literal(tail)])


QWEN_XML = QwenXml()
