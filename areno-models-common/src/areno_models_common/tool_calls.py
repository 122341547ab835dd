"""Helpers for tool parsers: calls written as JSON, and calls with an argument in each tag."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from areno.plugin import ToolCall, ToolParser, read_json

Schema = Mapping[str, Any]

_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")


def json_call(value: Any) -> ToolCall:
    """Builds a call from {"name": ..., "arguments": {...}}. Some models write "parameters"."""
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        bare: Any = {} if len(value) == 1 else None
        if isinstance(arguments := value.get("arguments", value.get("parameters", bare)), dict):
            json.dumps(arguments, ensure_ascii=False).encode()  # raises on a lone surrogate
            return ToolCall(value["name"], arguments)
    raise ValueError("not a name and an object of arguments")


class TaggedParser(ToolParser):
    """Reads formats that write each argument as bare text between tags."""

    def unenforced(self, schema: Schema) -> str | None:
        texts = (each for each in _properties(schema).values() if "string" in _types(each, schema))
        return next((word for each in texts for word in _STRING_KEYWORDS if word in each), None)

    @staticmethod
    def cast(text: str, key: str, parameters: Schema) -> Any:
        """Converts `text` to the type that the schema `parameters` gives the argument `key`."""
        types = _types(_properties(parameters).get(key, {}), parameters)
        try:
            value, end = (
                (_PYTHON_WORDS[text], len(text)) if text in _PYTHON_WORDS else read_json(text)
            )
        except ValueError:
            return text
        own = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
        kind = "null" if value is None else own.get(type(value))
        allowed = kind in types or (kind == "integer" and "number" in types)
        is_meant = allowed or ("string" not in types and kind is not None)
        return value if is_meant and not text[end:].strip() else text

    @staticmethod
    def arguments_grammar(
        schema: Schema,
        around: Callable[[str], tuple[str, str]],
        literal: Callable[[str], str],
        value: Callable[[Schema], str],
    ) -> str:
        """Returns the arguments' grammar. `around(key)` gives the text on each side of a value."""
        arguments = []
        for key, own in _properties(schema).items():
            if _types(own, schema) != {"string"}:
                inner = value(
                    {**own, **{k: schema[k] for k in ("$defs", "definitions") if k in schema}}
                )
            elif choices := _resolved(own, schema).get("enum"):
                inner = "({})".format(" | ".join(literal(choice) or '""' for choice in choices))
            else:
                inner = "/[^<]*/"  # no "<", so that the next tag must end the value
            before, after = around(key)
            # Free text already matches the line break before its closing tag.
            after = after.lstrip("\n") if inner.startswith("/") else after
            optional = "?" * (key not in schema.get("required", ()))
            arguments.append(f"({literal(before)} {inner} {literal(after)}){optional}")
        return " ".join(arguments)


def _properties(schema: Schema) -> dict[str, Schema]:
    found = schema.get("properties")
    return (
        {k: v for k, v in found.items() if isinstance(v, dict)} if isinstance(found, dict) else {}
    )


def _resolved(schema: Schema, root: Schema) -> Schema:
    found = root.get("$defs", {}).get(str(schema.get("$ref")).rpartition("/")[2])
    return found if isinstance(found, dict) else schema


def _types(schema: Schema, root: Schema) -> set[str]:
    options = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    types: set[str] = set()
    for option in (_resolved(each, root) for each in options if isinstance(each, dict)):
        named = option.get("type", [])
        types |= set(map(str, named)) if isinstance(named, list) else {str(named)}
        types |= {"string" for choice in option.get("enum", ()) if isinstance(choice, str)}
    return types
