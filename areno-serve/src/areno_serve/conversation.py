"""A request's chat in the form that templates expect, whichever API it came by."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from areno.internal import kind_of
from areno.plugin import ArenoError, Chat
from areno_serve.errors import ApiError
from areno_serve.fields import Fields, Name

Message = dict[str, Any]
Ending = Literal["new reply", "open message", "nothing"]  # what a prompt ends with
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Wanted = Effort | Literal["default"] | None  # "default" turns reasoning on, and sets no effort
MAX_PARTS = 16384  # content parts and tool calls, in all of a request's messages
_KINDS = {"image": "an image", "video": "a video"}
_ROLES = ("system", "user", "assistant", "tool")
# Clients send replies back with additions of their own, which no template is meant to see.
_FIELDS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name", "is_error")


def read_messages(given: Sequence[Message | None], param: str) -> list[Message]:
    """Reads a request's chat as a dataset's is read. An error names the item that is at fault.

    None holds the place of an item that is not shown to the model.
    """
    items = {index: item for index, item in enumerate(given) if item is not None}
    if not items:
        raise ApiError(f"'{param}' has no message.", param)
    lists = (value for item in items.values() for value in item.values() if isinstance(value, list))
    if sum(map(len, lists)) > MAX_PARTS:
        raise ApiError(f"'{param}' has over {MAX_PARTS} parts and tool calls.", param)
    for index, item in items.items():
        try:
            _check(Chat.read_messages([item]))
        except (ArenoError, TypeError) as error:
            place = f"{param}.{index}.content" if "part" in str(error) else f"{param}.{index}"
            raise ApiError(f"Invalid '{place}': {error}", place, "invalid_value") from error
    messages = Chat.read_messages([*items.values()])
    return [{k: v for k, v in message.items() if k in _FIELDS} for message in messages]


def _check(messages: Iterable[Any]) -> None:
    for message in messages:
        if message["role"] not in _ROLES:
            raise ArenoError(f"its role must be one of {', '.join(_ROLES)}.")
        if message["role"] == "assistant" and isinstance(message["content"], list):
            raise ArenoError("an assistant message cannot have images or video.")
        if not all(isinstance(message.get(key, ""), str) for key in ("name", "tool_call_id")):
            raise ArenoError("its 'name' and 'tool_call_id' must be text.")


class Function(Fields):
    name: Name = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] = {}
    strict: bool = False
    # `transformers` and BFCL describe a tool's result under these keys, and templates show them.
    returns: Any = Field(None, alias="return")
    response: Any = None

    def for_template(self) -> dict[str, Any]:
        keys = {"name", "description", "parameters", "returns", "response"}
        shown = self.model_dump(include=keys, exclude_none=True, by_alias=True)
        return {"type": "function", "function": shown}


class Format(Fields):
    """A `response_format` with its `json_schema` object flattened into it."""

    model_config = ConfigDict(extra="ignore")
    type: Literal["text", "json_object", "json_schema"]
    content: dict[str, Any] | None = Field(None, alias="schema")

    def reply_schema(self, param: str) -> dict[str, Any] | None:
        if (self.type == "json_schema") == (self.content is None):
            raise ApiError(f"'{param}' has a 'schema' exactly when its type is json_schema.", param)
        return {"text": None, "json_object": {"type": "object"}}.get(self.type, self.content)


class ReasoningOptions(Fields):
    # The reasoning comes back whole, the template decides how much of it the model sees again,
    # and a model here has one mode.
    ignored = frozenset({"summary", "generate_summary", "context", "mode"})
    neutral: ClassVar = {"exclude": (False,)}
    effort: Effort | None = None
    enabled: bool | None = None

    @property
    def wanted(self) -> Wanted:
        if self.enabled is None:
            return self.effort
        return (self.effort or "default") if self.enabled else "none"


@dataclass(frozen=True)
class NamedTool:
    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Function] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reply_schema: dict[str, Any] | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    ending: Ending = "new reply"
    effort: Wanted = None
    thinking_budget: int | None = None  # the most tokens of reasoning
    notes: Collection[str] = ()  # for the log: what the request gave that cannot be used

    def __post_init__(self) -> None:
        if self.tool_choice not in ("auto", "none") and not self.callable_tools:
            raise ApiError("'tool_choice' asks for a tool that is not in 'tools'.", "tool_choice")

    def with_tool_results_of(self, kinds: Collection[str]) -> "Conversation":
        """Puts a note in place of a tool's image or video, unless it is of one of `kinds`. A coding
        client keeps such a part in its history, so to refuse it would end the session."""
        notes = dict.fromkeys(self.notes)

        def shown(part: Message) -> Message:
            if (kind := kind_of(part)) in ("", *kinds):
                return part
            notes[f"Not shown: {_KINDS[kind]} from a tool, as this model takes no {kind}s"] = None
            return {
                "type": "text",
                "text": f"[The tool returned {_KINDS[kind]}, which you cannot see.]",
            }

        messages = [
            dict(Chat.read_messages([each | {"content": [*map(shown, each["content"])]}])[0])
            if each["role"] == "tool" and isinstance(each["content"], list)
            else each
            for each in self.messages
        ]
        return replace(self, messages=messages, notes=[*notes])

    @property
    def callable_tools(self) -> list[Function]:
        if isinstance(self.tool_choice, NamedTool):
            return [tool for tool in self.tools if tool.name == self.tool_choice.name]
        return [] if self.tool_choice == "none" else self.tools

    @property
    def shown_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else [tool.for_template() for tool in self.tools]
