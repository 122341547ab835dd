"""What a model family says about its wire format for reasoning and tool calls."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from areno.base.plugins.registry import installed
from areno.chat.reasoning import USUAL_MARKERS, Markers

Schemas = Mapping[str, Mapping[str, Any]]  # each offered tool's parameters, by its name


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
