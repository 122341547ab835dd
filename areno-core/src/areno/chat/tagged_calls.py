"""For wire formats that write each argument between tags: strings bare, the rest as JSON."""

from collections.abc import Callable, Mapping
from typing import Any

from areno.chat.tool_parsers import ToolParser, read_json

Schema = Mapping[str, Any]
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")


class TaggedParser(ToolParser):
    def unenforced(self, schema: Schema) -> str | None:
        texts = (each for each in _properties(schema).values() if "string" in _types(each, schema))
        return next((word for each in texts for word in _STRING_KEYWORDS if word in each), None)

    @staticmethod
    def cast(text: str, key: str, parameters: Schema) -> Any:
        """The value that `text` stands for, going by the argument's schema."""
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
        """`around(key)` gives the text before and after that argument's value."""
        arguments = []
        for key, own in _properties(schema).items():
            if _types(own, schema) != {"string"}:
                inner = value(
                    {**own, **{k: schema[k] for k in ("$defs", "definitions") if k in schema}}
                )
            elif choices := _resolved(own, schema).get("enum"):
                inner = "({})".format(" | ".join(literal(choice) or '""' for choice in choices))
            else:
                inner = "/[^<]*/"  # so that a tag can only be its end
            before, after = around(key)
            # Free text takes in the line break before its closing tag.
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
