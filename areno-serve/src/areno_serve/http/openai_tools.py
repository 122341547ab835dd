"""OpenAI's kinds of tool and of tool choice, in the flat form of the Responses API."""

from typing import Any, Literal

from pydantic import Field

from areno_serve.conversation import Function, NamedTool, ToolChoice
from areno_serve.errors import ApiError
from areno_serve.fields import Fields, Json, Name, Objects
from areno_serve.toolset import CUSTOM_INPUT, Tool, Toolset, function_name

TOOL_SEARCH = "tool_search"
# Every tool that a request defines is shown to the model, and each call ends the model's turn.
_HINTS = frozenset({"defer_loading", "async", "cache_control", "eager_input_streaming"})


class FunctionTool(Function):
    ignored = _HINTS
    type: Literal["function"] = "function"
    output_schema: Json | None = None
    allowed_callers: list[str] | None = Field(None, fail_fast=True)

    def as_function(self) -> Function:
        return self.model_copy(update={"returns": self.returns or self.output_schema})


class InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Fields):
    """A custom tool takes free text, and not JSON arguments."""

    ignored = _HINTS
    type: Literal["custom"]
    name: Name = Field(min_length=1)
    description: str | None = None
    format: InputFormat = InputFormat()
    allowed_callers: list[str] | None = Field(None, fail_fast=True)

    def as_function(self) -> Function:
        about = "The tool's whole input, as plain text."
        if self.format.type == "grammar":
            about += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_INPUT: {"type": "string", "description": about}},
            "required": [CUSTOM_INPUT],
            "additionalProperties": False,
        }
        return Function(name=self.name, description=self.description, parameters=parameters)


class Namespace(Fields):
    ignored = _HINTS
    type: Literal["namespace"]
    name: Name = Field(min_length=1)
    description: str = ""
    tools: Objects


class ToolSearch(Fields):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: Json = {}


class Reference(Fields):
    """A reference names a tool or a namespace. A hosted tool has only a type."""

    model_config = Fields.model_config | {"extra": "ignore"}
    type: Name
    name: Name | None = None
    namespace: Name | None = None

    def names(self, tools: Toolset) -> list[str]:
        if self.type == "namespace":
            return tools.names_in(self.name or "")
        return [function_name(self.name or self.type, self.namespace)]


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Reference] = Field(max_length=1024, fail_fast=True)


def add_tool(tools: Toolset, written: Json, place: str, may_replace: bool = False) -> list[str]:
    """Adds the tool or the namespace at `place` in the body, and returns the functions' names."""
    match written.get("type", "function"):
        case "namespace":
            namespace = Namespace.at(written, place)
            return [
                _add_callable(tools, each, f"{place}.tools.{i}", may_replace, namespace, i == 0)
                for i, each in enumerate(namespace.tools)
            ]
        case "tool_search":
            search = ToolSearch.at(written, place)
            if search.execution == "server":  # it would find only tools that are already shown
                return []
            shown = Function(name=TOOL_SEARCH, **search.model_dump(exclude={"type", "execution"}))
            tools.add(Tool(shown, TOOL_SEARCH, kind="tool_search"), None, may_replace)
            return [TOOL_SEARCH]
        case str(kind) if kind.startswith("web_search"):  # Codex offers it in every request
            tools.notes.add("Not used: the web_search tool, as this server cannot search the web")
            return []
    return [_add_callable(tools, written, place, may_replace)]


def _add_callable(
    tools: Toolset,
    written: Json,
    place: str,
    may_replace: bool,
    namespace: Namespace | None = None,
    is_first: bool = False,
) -> str:
    tool: FunctionTool | CustomTool
    match written.get("type") or "function":
        case "function":
            tool = FunctionTool.at(written, place)
        case "custom":
            tool = CustomTool.at(written, place)
            if tool.format.type == "grammar":
                tools.notes.add("Not enforced: a custom tool's grammar, which the model is shown")
        case kind:
            raise ApiError(
                f"A tool of type {kind!r:.60} is not supported. Offer a function or a custom tool.",
                f"{place}.type",
                "invalid_value",
            )
    prefix, description = namespace.name if namespace else None, tool.description
    if namespace and namespace.description and is_first:  # it can be long, so it is shown once
        about = f"About the {namespace.name} tools: {namespace.description}"
        description = f"{description}\n\n{about}" if description else about
    name = function_name(tool.name, prefix)
    function = tool.as_function().model_copy(update={"name": name, "description": description})
    tools.add(Tool(function, tool.name, prefix, tool.type), tool.allowed_callers, may_replace)
    return name


def read_tool_choice(tools: Toolset, written: Any) -> ToolChoice:
    """Returns the choice. One of `allowed_tools` also withdraws the other tools."""
    if written in ("auto", "none", "required"):
        return written
    if isinstance(written, dict) and written.get("type") == "allowed_tools":
        allowed = AllowedTools.at(written, "tool_choice")
        tools.keep_only({name for each in allowed.tools for name in each.names(tools)})
        return allowed.mode
    named = Reference.at(written, "tool_choice")
    return NamedTool(function_name(named.name or named.type, named.namespace))


def flattened(written: Any) -> Any:
    """Chat completions nest a tool's fields under its type. This moves them beside the type."""
    if not isinstance(written, dict):
        return written
    kind = written.get("type") or "function"
    if not (isinstance(kind, str) and isinstance(inner := written.get(kind), dict)):
        return written
    outer = {key: value for key, value in written.items() if key != kind}
    return outer | inner | {"type": kind}
