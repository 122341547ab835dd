"""Parses Gemma 4's tool calls.

They look like JSON, but have bare keys, and a special token in place of the quotation mark.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from areno.plugin import Schemas, ToolCall, ToolParser, read_json

Schema = Mapping[str, Any]
_QUOTE = '<|"|>'
_HEAD = re.compile(r"<\|tool_call>\s*call:([^{}<\n]+)(?=\{)")
_KEY = re.compile(rf"\s*(?:{re.escape(_QUOTE)}(.*?){re.escape(_QUOTE)}|([^:{{}}<]+?))\s*:", re.S)
_SPACE = re.compile(r"\s*")
_MAX_DEPTH = 64
_ENFORCED = {"type", "properties", "required", "items", "enum", "anyOf", "$ref", "$defs"}
_HARMLESS = {"title", "description", "default", "examples", "additionalProperties"}


class Gemma4Calls(ToolParser):
    call_starts, call_end = ("<|tool_call>",), "<tool_call|>"
    thinking = "<|channel>thought\n", "<channel|>"
    call_separator = ""
    inner_markers = (_QUOTE,)

    def suits(self, template: str) -> bool:
        return "<|tool_call>call:" in template

    def read_call(self, text: str, schemas: Schemas) -> tuple[ToolCall, int]:
        if not (head := _HEAD.match(text)):
            raise ValueError("no name")
        arguments, end = _read(text, head.end(), 0)
        if not text.startswith(self.call_end, end):
            raise ValueError("no closing marker")
        return ToolCall(head[1], arguments), end + len(self.call_end)

    def call_grammar(
        self,
        name: str,
        schema: Schema,
        literal: Callable[[str], str],
        value: Callable[[Schema], str],
    ) -> str:
        arguments = _Grammar(schema, literal, value).of(schema, 0)
        return " ".join([literal(f"<|tool_call>call:{name}"), arguments, literal(self.call_end)])

    def unenforced(self, schema: Schema) -> str | None:
        if schema.get("type") in ("number", "integer"):
            return None  # numbers are written as in JSON
        inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
        inner += [*schema.get("anyOf", ()), schema.get("items")]
        below = (self.unenforced(each) for each in inner if isinstance(each, dict))
        return min(schema.keys() - _ENFORCED - _HARMLESS, default=next(filter(None, below), None))


def _read(text: str, start: int, depth: int) -> tuple[Any, int]:
    """Returns the value at `start`, and the index after any whitespace that follows it."""
    start = _skip(text, start)
    if text.startswith(_QUOTE, start):
        end = text.index(_QUOTE, start := start + len(_QUOTE))
        return text[start:end], _skip(text, end + len(_QUOTE))
    if not (closing := {"{": "}", "[": "]"}.get(text[start : start + 1])):
        value, end = read_json(text, start)
        return value, _skip(text, end)
    entries: list[tuple[str, Any]] = []
    end = _skip(text, start + 1)
    while not text.startswith(closing, end):
        if (entries and not text.startswith(",", end)) or depth > _MAX_DEPTH:
            raise ValueError("no comma, or nested too deep")
        name, end = "", end + bool(entries)
        if closing == "}":
            if not (key := _KEY.match(text, end)):
                raise ValueError("no key")
            name, end = key[2] or key[1], key.end()
        value, end = _read(text, end, depth + 1)
        entries.append((name, value))
    return dict(entries) if closing == "}" else [value for _, value in entries], _skip(
        text, end + 1
    )


def _skip(text: str, start: int) -> int:
    return _SPACE.match(text, start).end()  # type: ignore[union-attr]


class _Grammar:
    _DEEPEST = 6  # a schema may refer to itself

    def __init__(
        self, root: Schema, literal: Callable[[str], str], value: Callable[[Schema], str]
    ) -> None:
        self._root, self._literal, self._value = root, literal, value

    def of(self, schema: Schema, depth: int) -> str:
        schema = self._root.get("$defs", {}).get(str(schema.get("$ref")).rpartition("/")[2], schema)
        kind = schema.get("type") if depth < self._DEEPEST else "null"
        if "enum" in schema and kind != "null":
            choices = (
                self._literal(f"{_QUOTE}{c}{_QUOTE}")
                if isinstance(c, str)
                else self._value({"const": c})
                for c in schema["enum"]
            )
        elif isinstance(kind, list) or (kind is None and "anyOf" in schema):
            options = schema.get("anyOf") or [{**schema, "type": each} for each in schema["type"]]
            choices = (self.of(option, depth + 1) for option in options)
        else:
            return self._typed(kind, schema, depth + 1)
        return f"({' | '.join(choices)})"

    def _typed(self, kind: Any, schema: Schema, depth: int) -> str:
        if kind in ("object", "dict"):
            return f'"{{" {self._fields(schema, depth)} "}}"'
        if kind == "array":
            item = self.of(schema.get("items", {}), depth)
            return f'"[" ({item} ("," {item})*)? "]"'
        if kind in ("number", "integer"):
            return self._value(schema)
        if kind in ("boolean", "null", "float"):
            return self._value({"type": kind.replace("float", "number")})
        return f"{self._literal(_QUOTE)} /[^<]*/ {self._literal(_QUOTE)}"

    def _fields(self, schema: Schema, depth: int) -> str:
        """Returns the grammar of an object's fields, in the order that the template writes them.

        Any field up to the first required one may come first.
        """
        required = schema.get("required", ())
        keys = sorted(schema.get("properties", {}), key=str.lower)
        fields = [
            f"{self._literal(f'{key}:')} {self.of(schema['properties'][key], depth)}"
            for key in keys
        ]
        later = [
            f'("," {field}){"?" * (key not in required)}'
            for key, field in zip(keys, fields, strict=True)
        ]
        last_first = next((i for i, key in enumerate(keys) if key in required), len(keys) - 1)
        starts = [" ".join([fields[i], *later[i + 1 :]]) for i in range(last_first + 1)]
        return f"({' | '.join(starts)}){'?' * (not set(required) & set(keys))}" if keys else ""


GEMMA4_CALLS = Gemma4Calls()
