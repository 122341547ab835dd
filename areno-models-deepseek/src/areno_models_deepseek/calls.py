"""Parses the tool calls of DeepSeek-V3 and R1, and the shorter ones of V3.1."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from areno.plugin import Schemas, ToolCall, ToolParser, json_call, read_json

_BEFORE, _AFTER = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_START, _MIDDLE, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_HEAD = re.compile(
    rf"(?:{_BEFORE}\s*)?{_START}(?:function{_MIDDLE}([^\s<]+)\s*```json|([^\s<]+){_MIDDLE})"
)
_TAIL = re.compile(rf"\s*(?:```)?\s*{_END}")


class DeepseekCalls(ToolParser):
    call_starts, call_end = (_BEFORE, _START), _END
    around_calls, inner_markers = (_BEFORE, _AFTER), (_MIDDLE,)

    def __init__(self, is_fenced: bool) -> None:
        self._is_fenced, self.call_separator = is_fenced, "\n" * is_fenced

    def suits(self, template: str) -> bool:
        has_hermes_markup = "<tool_call>" in template  # as a run adds where tools are not shown
        return (
            _START in template
            and ("```json" in template) == self._is_fenced
            and not has_hermes_markup
        )

    def read_call(self, text: str, schemas: Schemas) -> tuple[ToolCall, int]:
        if not (head := _HEAD.match(text)):
            raise ValueError("no name")
        arguments, end = read_json(text, head.end())
        if not (tail := _TAIL.match(text, end)):
            raise ValueError("no closing marker")
        return json_call({"name": head[1] or head[2], "arguments": arguments}), tail.end()

    def call_grammar(
        self,
        name: str,
        schema: Mapping[str, Any],
        literal: Callable[[str], str],
        value: Callable[[Mapping[str, Any]], str],
    ) -> str:
        head = f"function{_MIDDLE}{name}\n```json\n" if self._is_fenced else name + _MIDDLE
        tail = "\n```" * self._is_fenced + _END
        return " ".join([literal(_START + head), value(schema), literal(tail)])


DEEPSEEK_V3, DEEPSEEK_V3_1 = DeepseekCalls(is_fenced=True), DeepseekCalls(is_fenced=False)
