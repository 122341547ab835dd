"""Tool calls of the form [[name {"argument": 1}]]."""

import re

from areno.plugin import ToolParser, json_call, read_json


class Bracket(ToolParser):
    call_starts, call_end = ("[[",), "]]"

    def suits(self, template):
        return "[[name {" in template

    def read_call(self, text, schemas):
        if not (head := re.match(r"\[\[([\w.-]+) ", text)):
            raise ValueError("no name")
        arguments, end = read_json(text, head.end())
        if not text.startswith("]]", end):
            raise ValueError("no closing brackets")
        return json_call({"name": head[1], "arguments": arguments}), end + 2

    def call_grammar(self, name, schema, literal, value):
        return " ".join([literal(f"[[{name} "), value(schema), literal("]]")])


BRACKET = Bracket()
