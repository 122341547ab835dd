"""Parses the tool calls of Ling 3.0 and GLM, which differ only in their line breaks.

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
    # These follow the name, each key, each value, and the last argument.
    breaks = "\n", "\n", "", "\n"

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
        after_name, after_key, after_value, after_all = self.breaks
        arguments = self.arguments_grammar(
            schema,
            lambda key: (
                f"<arg_key>{key}</arg_key>{after_key}<arg_value>",
                f"</arg_value>{after_value}",
            ),
            literal,
            value,
        )
        head, tail = f"<tool_call>{name}{after_name}", f"{after_all}</tool_call>"
        return " ".join([literal(head), arguments, literal(tail)])


class GlmCalls(Ling3Calls):
    """GLM-4.5 and 4.6 put each tag on a line. From GLM-4.7 on, there are no line breaks."""

    def __init__(self, gap: str) -> None:
        self.breaks, self.call_separator = (gap, gap, gap, ""), gap

    def suits(self, template: str) -> bool:
        is_glm = "[gMASK]" in template and "<arg_key>" in template
        return is_glm and ("</arg_key>\n" in template) == bool(self.call_separator)


LING3_CALLS, GLM_4_5_CALLS, GLM_4_7_CALLS = Ling3Calls(), GlmCalls("\n"), GlmCalls("")
