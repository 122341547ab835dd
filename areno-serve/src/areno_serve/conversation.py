"""A `Conversation` holds a chat in the form that templates expect, whichever route it came by."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field

from areno.internal import images_in, is_image
from areno.plugin import read_json
from areno_serve.bodies import Fields
from areno_serve.errors import ApiError

Message = dict[str, Any]
_TEXT_PARTS = dict.fromkeys(("text", "input_text", "output_text", "reasoning_text"), "text")
_TEXT_PARTS["refusal"] = "refusal"


def _joined(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Joins the parts of `content` into one text. Content that has images stays a list of parts."""
    if isinstance(content, str):
        return content
    if any(map(is_image, content)):
        sources = images_in([{"content": content}])
        return [
            {"type": "image", "image": next(sources)}
            if is_image(part)
            else {"type": "text", "text": _joined([part])}
            for part in content
        ]
    texts = [part.get(_TEXT_PARTS.get(str(part.get("type")), "")) for part in content]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str):
            raise ValueError(
                f"a part of type '{part.get('type')}' is not supported, only text and images"
            )
    return "\n".join(map(str, texts))


Content = Annotated[str | list[dict[str, Any]], AfterValidator(_joined)]


class Function(Fields):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] = {}
    strict: bool = False

    def for_template(self) -> dict[str, Any]:
        shown = self.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        return {"type": "function", "function": shown}


class Format(Fields):
    """A `Format` is a `response_format` with its `json_schema` object flattened into it."""

    model_config = ConfigDict(extra="ignore")
    type: Literal["text", "json_object", "json_schema"]
    content: dict[str, Any] | None = Field(None, alias="schema")

    def reply_schema(self, param: str) -> dict[str, Any] | None:
        if (self.type == "json_schema") == (self.content is None):
            raise ApiError(f"'{param}' has a 'schema' exactly when its type is json_schema.", param)
        return {"text": None, "json_object": {"type": "object"}}.get(self.type, self.content)


@dataclass(frozen=True)
class NamedTool:
    name: str


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Function] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reply_schema: dict[str, Any] | None = None
    template_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise ApiError("Two tools have the same name.", "tools")
        if self.tool_choice not in ("auto", "none") and not self.callable_tools:
            raise ApiError("'tool_choice' asks for a tool that is not in 'tools'.", "tool_choice")

    @property
    def callable_tools(self) -> list[Function]:
        if isinstance(self.tool_choice, NamedTool):
            return [tool for tool in self.tools if tool.name == self.tool_choice.name]
        return [] if self.tool_choice == "none" else self.tools

    @property
    def shown_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else [tool.for_template() for tool in self.tools]


def turn(role: str, content: str | list[Any], **others: Any) -> Message:
    """Builds a message. An empty field is left out, because templates test whether a key exists."""
    kept = {key: value for key, value in others.items() if value}
    return {"role": "system" if role == "developer" else role, "content": content, **kept}


def past_call(call_id: str | None, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """Builds a tool call for a template, which expects the arguments as a dict.

    Arguments that are not a JSON object stay as text.
    """
    value: Any = arguments or {}
    if isinstance(value, str):
        try:
            parsed, end = read_json(value)
            json.dumps(parsed, ensure_ascii=False).encode()
            value = parsed if isinstance(parsed, dict) and not value[end:].strip() else value
        except ValueError:
            pass
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": value}}
