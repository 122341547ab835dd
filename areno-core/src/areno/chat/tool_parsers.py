"""What a model family says about its wire format for reasoning and tool calls."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from areno.base.plugins.registry import installed

Schema = Mapping[str, Any]
Schemas = Mapping[str, Schema]  # each offered tool's parameters, by its name
Markers = tuple[str, str]  # what opens the reasoning, and what closes it
USUAL_MARKERS: Markers = ("<think>", "</think>")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class ToolParser(ABC):
    """It holds no state: `ReplyReader` finds where calls begin, and asks it to read each."""

    call_starts: tuple[str, ...]
    call_end: str
    thinking: Markers = USUAL_MARKERS
    # A call is one only at the start of the reply, or right after another.
    calls_come_first = False
    # What the template writes between two calls. None if it shows only one.
    call_separator: str | None = "\n"
    # Special tokens within a call, which decoding must keep.
    inner_markers: tuple[str, ...] = ()

    @abstractmethod
    def suits(self, template: str) -> bool:
        """Whether this chat template writes calls in this format."""

    @abstractmethod
    def read_call(self, text: str, schemas: Schemas) -> tuple[ToolCall, int]:
        """The call that `text` starts with, and its length.

        Raises `ValueError` if it is malformed or unfinished. More text must not change a result.
        """

    @abstractmethod
    def call_grammar(
        self,
        name: str,
        schema: Mapping[str, Any],
        literal: Callable[[str], str],
        value: Callable[[Mapping[str, Any]], str],
    ) -> str:
        """A Lark expression for a call, built from `literal(text)` and JSON `value(schema)`."""

    def unenforced(self, schema: Mapping[str, Any]) -> str | None:
        """A keyword of `schema` that `call_grammar` would not enforce, if it has one."""
        return None


def _refuse(constant: str) -> float:
    raise ValueError(f"{constant} is not JSON")


def _finite(text: str) -> float:
    return number if abs(number := float(text)) < float("inf") else _refuse(text)


# Not strict: models often leave a line break in a string unescaped.
_decoder = json.JSONDecoder(strict=False, parse_constant=_refuse, parse_float=_finite)


def read_json(text: str, start: int = 0) -> tuple[Any, int]:
    """The JSON value after any space at `start`, and where it ends."""
    try:
        return _decoder.raw_decode(text, len(text) - len(text[start:].lstrip()))
    except RecursionError as error:
        raise ValueError("nested too deep") from error


def json_call(value: Any) -> ToolCall:
    """From {"name": ..., "arguments": {...}}, which some models spell "parameters"."""
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        bare: Any = {} if len(value) == 1 else None
        if isinstance(arguments := value.get("arguments", value.get("parameters", bare)), dict):
            json.dumps(arguments, ensure_ascii=False).encode()  # half a character is a ValueError
            return ToolCall(value["name"], arguments)
    raise ValueError("not a name and an object of arguments")


def choose_parser(template: str, name: str | None = None) -> ToolParser | None:
    """The parser of that name, or else the installed one that suits the template."""
    registry = installed()
    if name:
        parser: ToolParser = registry.load("tool_parsers", name)
        return parser
    for each in registry.names("tool_parsers"):
        try:
            if (parser := registry.load("tool_parsers", each)).suits(template):
                return parser
        except Exception as error:  # one plugin's fault must not stop the others' models
            logging.getLogger("areno").warning("Passing over the parser %s: %s", each, error)
    return None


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
