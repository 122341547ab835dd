"""Tool parsers, each of which describes a model family's format for reasoning and tool calls."""

import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from areno.chat.nesting import shallow, too_deep
from areno.plugins.registry import installed

Schema = Mapping[str, Any]
Schemas = Mapping[str, Schema]  # each offered tool's parameters, by its name
Markers = tuple[str, str]  # what opens the reasoning, and what closes it
USUAL_MARKERS: Markers = ("<think>", "</think>")
_SPACE = re.compile(r"\s*")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class ToolParser(ABC):
    """Reads one format of tool call. It has no state: `ReplyReader` finds the calls."""

    call_starts: tuple[str, ...]
    call_end: str
    thinking: Markers = USUAL_MARKERS
    # If true, a call counts only at the start of the reply, or right after another call.
    calls_come_first = False
    # The template writes this text between two calls. None means that it shows only one call.
    call_separator: str | None = "\n"
    # These special tokens occur within a call, so detokenizing must keep them.
    inner_markers: tuple[str, ...] = ()
    # The template writes these before a turn's first call, and after its last.
    around_calls: Markers = ("", "")
    # This markup frames a reply's text, and is left out of it.
    hidden_markers: tuple[str, ...] = ()

    @abstractmethod
    def suits(self, template: str) -> bool:
        """Returns whether the chat template `template` writes calls in this parser's format."""

    @abstractmethod
    def read_call(self, text: str, schemas: Schemas) -> tuple[ToolCall, int]:
        """Returns the tool call that `text` starts with, and the call's length.

        Raises `ValueError` if the call is malformed or unfinished. Appending to `text` must not
        change a result that was already returned.
        """

    @abstractmethod
    def call_grammar(
        self,
        name: str,
        schema: Mapping[str, Any],
        literal: Callable[[str], str],
        value: Callable[[Mapping[str, Any]], str],
    ) -> str:
        """Returns a Lark expression for a call, from `literal(text)` and JSON `value(schema)`."""

    def unenforced(self, schema: Mapping[str, Any]) -> str | None:
        """Returns a keyword of `schema` that `call_grammar` would not enforce, if there is one."""
        return None


def _refuse(constant: str) -> float:
    raise ValueError(f"{constant} is not JSON")


def _finite(text: str) -> float:
    return number if abs(number := float(text)) < float("inf") else _refuse(text)


# The decoder is not strict, because models often leave a line break in a string unescaped.
_decoder = json.JSONDecoder(strict=False, parse_constant=_refuse, parse_float=_finite)


def read_json(text: str, start: int = 0) -> tuple[Any, int]:
    """Returns the JSON value at `start`, after any whitespace, and the index where it ends."""
    try:
        value, end = _decoder.raw_decode(text, _SPACE.match(text, start).end())  # type: ignore[union-attr]
    except RecursionError as error:
        raise too_deep("a value") from error
    return shallow(value, "a value"), end


def json_call(value: Any) -> ToolCall:
    """Builds a call from {"name": ..., "arguments": {...}}. Some models write "parameters"."""
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        bare: Any = {} if len(value) == 1 else None
        if isinstance(arguments := value.get("arguments", value.get("parameters", bare)), dict):
            json.dumps(arguments, ensure_ascii=False).encode()  # raises on a lone surrogate
            return ToolCall(value["name"], arguments)
    raise ValueError("not a name and an object of arguments")


def choose_parser(template: str, name: str | None = None) -> ToolParser | None:
    """Returns the parser called `name`, or else the installed parser that suits `template`."""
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
