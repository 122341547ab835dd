"""The body of Anthropic's /v1/messages. Its system messages may change the tools and the effort."""

import json
import re
from typing import ClassVar, Literal

from pydantic import Field

from areno_serve.conversation import (
    Conversation,
    Effort,
    Format,
    Function,
    Message,
    NamedTool,
    ReasoningOptions,
    ToolChoice,
    read_messages,
)
from areno_serve.errors import ApiError
from areno_serve.fields import Fields, Json, Name, Objects
from areno_serve.http.bodies import MAX_MESSAGES, Body, Stop, Tools
from areno_serve.toolset import Tool, Toolset

# Some clients put this line in the system prompt. It changes with each request, so no turn would
# continue the one before it.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)


class MessagesTool(Fields):
    # Every tool that a request defines is shown to the model, so none is deferred.
    ignored = frozenset({"cache_control", "eager_input_streaming", "defer_loading"})
    type: Literal["custom"] = "custom"
    name: Name = Field(min_length=1)
    description: str | None = None
    input_schema: Json
    input_examples: Objects = []
    strict: bool = False
    allowed_callers: list[str] | None = Field(None, fail_fast=True)

    def as_function(self) -> Function:
        lines = [self.description] if self.description else []
        lines += (
            f"Example input: {json.dumps(example, ensure_ascii=False)}"
            for example in self.input_examples
        )
        return Function(
            name=self.name,
            description="\n".join(lines) or self.description,
            parameters=self.input_schema,
            strict=self.strict,
        )


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @property
    def wanted(self) -> ToolChoice:
        if self.type == "tool":
            return NamedTool(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(Fields):
    ignored = frozenset({"display", "block_binding"})
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)

    @property
    def is_on(self) -> bool:
        """Anthropic defines `between_tools` as thinking turned off, but for notes on progress."""
        return self.type in ("enabled", "adaptive")


class OutputConfig(Fields):
    ignored = frozenset({"task_budget"})  # it is advice that only Claude is trained to read
    effort: Effort | None = None
    format: Format = Format.model_validate({"type": "text"})


class _ToolChange(Fields):
    type: Literal["tool_reference", "tool_definition"]
    name: Name = ""
    definition: Json = {}


class MessagesBody(Body):
    ignored = Body.ignored | {
        *("context_management", "inference_geo", "diagnostics"),
        *("billing_policy", "user_profile_id", "workspace_id", "server_timeout_minutes"),
        *("fallbacks", "fallback_credit_token"),  # they follow a refusal by Anthropic's filters
        "container",  # only a tool that is refused could use it
    }
    neutral: ClassVar = Body.neutral | {"mcp_servers": ([],), "resumption": ({"type": "disabled"},)}

    messages: Objects = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | Objects = ""
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: list[Stop] = Field([], max_length=16)
    tools: Tools = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # LiteLLM's place for `output_config.format`

    def conversation(self) -> Conversation:
        tools, effort, thinking = Toolset(), self.output_config.effort, self.thinking
        for index, tool in enumerate(self.tools):
            _add_tool(tools, tool, f"tools.{index}", may_replace=False)
        roles = [message.get("role") for message in self.messages]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=0)
        shown: list[Message | None] = []
        for index, message in enumerate(self.messages):
            if roles[index] != "system":
                shown.append(_with_references_as_text(message))
                continue
            place = f"messages.{index}"
            own = OutputConfig.at(message.get("output_config") or {}, f"{place}.output_config")
            effort = own.effort or effort
            content = _apply_tool_changes(tools, message.get("content"), f"{place}.content")
            is_cleared = message.get("clear_at") == "next_user_message" and index < last_user
            shown.append(message | {"content": content} if content and not is_cleared else None)
        messages = self._system() + read_messages(shown, "messages")
        return Conversation(
            messages,
            tools.functions,
            self.tool_choice.wanted,
            not self.tool_choice.disable_parallel_tool_use,
            (self.output_format or self.output_config.format).reply_schema("output_config.format"),
            ending="open message" if messages[-1]["role"] == "assistant" else "new reply",
            effort=ReasoningOptions(effort=effort, enabled=thinking and thinking.is_on).wanted,
            thinking_budget=thinking.budget_tokens if thinking else None,
            notes=tools.notes,
        )

    def _system(self) -> list[Message]:
        if not self.system:
            return []
        message = read_messages([{"role": "system", "content": self.system}], "system")[-1]
        if message["role"] != "system" or not isinstance(message["content"], str):
            raise ApiError("'system' can hold only text.", "system")
        text = _BILLING_LINE.sub("", message["content"])
        return [{"role": "system", "content": text}] if text.strip() else []


def _add_tool(tools: Toolset, written: Json, place: str, may_replace: bool) -> None:
    kind = written.get("type") or "custom"
    if str(kind).startswith("tool_search_tool"):  # it would find only tools that are already shown
        return
    if kind != "custom":
        raise ApiError(
            f"A tool of type {kind!r:.60} is not supported. Offer one with an 'input_schema'.",
            f"{place}.type",
        )
    tool = MessagesTool.at(written, place)
    tools.add(Tool(tool.as_function(), tool.name), tool.allowed_callers, may_replace)


def _apply_tool_changes(tools: Toolset, content: object, place: str) -> object:
    """Applies the blocks that add or remove a tool, and returns the rest of `content`."""
    if not isinstance(content, list):
        return content
    rest = []
    for index, block in enumerate(content):
        match block:
            case {"type": "tool_addition" | "tool_removal" as kind, "tool": written}:
                change = _ToolChange.at(written, f"{place}.{index}.tool")
                if kind == "tool_removal":
                    tools.withdraw(change.name)
                elif change.type == "tool_reference":
                    tools.restore(change.name)
                else:
                    where = f"{place}.{index}.tool.definition"
                    _add_tool(tools, change.definition, where, may_replace=True)
            case _:
                rest.append(block)
    return rest


def _with_references_as_text(block: Json) -> Json:
    """Rewrites the references to tools that a client's own tool search puts in its result."""
    match block:
        case {"type": "tool_reference", "tool_name": name}:
            return {"type": "text", "text": f"The tool {name} is now available."}
        case {"content": list(inner)}:
            parts = [_with_references_as_text(p) if isinstance(p, dict) else p for p in inner]
            return block | {"content": parts}
    return block
