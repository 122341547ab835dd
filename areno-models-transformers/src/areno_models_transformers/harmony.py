"""Parses gpt-oss's replies, in which reasoning, text and each call are messages."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from areno.plugin import Schemas, ToolCall, ToolParser, json_call, read_json

_NEXT, _TO = "<|start|>assistant", "to=functions."
# The template names the function before the channel, and the model usually names it after.
_HEAD = re.compile(
    r"(?:<\|channel\|>\w+ )?to=functions\.([^\s<]{1,256}+)[^{\n]{0,256}?<\|message\|>"
)


class Harmony(ToolParser):
    call_starts, call_end = (
        (_TO, *(f"<|channel|>{c} {_TO}" for c in ("commentary", "analysis"))),
        "}",
    )
    thinking, call_separator = ("<|channel|>analysis<|message|>", "<|end|>"), None
    inner_markers = ("<|constrain|>",)
    hidden_markers = (
        *(_NEXT, "<|end|>"),
        *("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
        "<|channel|>final <|constrain|>json<|message|>",
    )

    def suits(self, template: str) -> bool:
        return "<|channel|>commentary" in template and "functions." in template

    def read_call(self, text: str, schemas: Schemas) -> tuple[ToolCall, int]:
        if not (head := _HEAD.match(text)):
            raise ValueError("no function")
        arguments, end = read_json(text, head.end())
        return json_call({"name": head[1], "arguments": arguments}), end

    def call_grammar(
        self,
        name: str,
        schema: Mapping[str, Any],
        literal: Callable[[str], str],
        value: Callable[[Mapping[str, Any]], str],
    ) -> str:
        head = f" {_TO}{name}<|channel|>commentary json<|message|>"
        return f"({literal(_NEXT)})? {literal(head)} {value(schema)}"


HARMONY = Harmony()
