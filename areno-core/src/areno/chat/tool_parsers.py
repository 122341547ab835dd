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
