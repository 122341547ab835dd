"""The body of /v1/responses. Besides messages, its input may change the tools and the settings."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from areno_serve.conversation import Conversation, Format, Message, ReasoningOptions, read_messages
from areno_serve.errors import ApiError
from areno_serve.fields import Fields, Json, Name, Objects
from areno_serve.http.bodies import MAX_MESSAGES, Body, TemplateOptions, Tools
from areno_serve.http.openai_tools import TOOL_SEARCH, Reference, add_tool, read_tool_choice
from areno_serve.toolset import CUSTOM_INPUT, Toolset, function_name

_LOGPROBS = "message.output_text.logprobs"


class TextOptions(Fields):
    ignored = frozenset({"verbosity"})
    format: Format = Format.model_validate({"type": "text"})


class CacheOptions(Fields):
    ignored = frozenset({"comparison_response_id", "mode", "ttl"})
    prewarm: bool = False


class ResponseBody(Body):
    ignored = (Body.ignored - {"prompt_cache_options"}) | {
        *("access_programs", "background_options", "storage_routing", "image", "max_tool_calls"),
        "context_management",  # like `truncation`, it acts only on a prompt that grows too long
    }
    neutral: ClassVar = Body.neutral | {
        "background": (False,),
        "truncation": ("disabled", "auto"),
        "top_logprobs": (0,),
    }

    input: str | Annotated[Objects, Field(max_length=MAX_MESSAGES)] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    chat_template_kwargs: TemplateOptions = {}
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[Name] = Field([], max_length=64)
    prompt_cache_options: CacheOptions = CacheOptions()

    def conversation(self, tools: Toolset) -> Conversation:
        """Reads the chat, and fills `tools` with those that it offers."""
        if _LOGPROBS in self.include:  # the other values are about data that no reply here has
            raise ApiError(f"'{_LOGPROBS}' is not supported. Use chat completions.", "include")
        for index, tool in enumerate(self.tools):
            add_tool(tools, tool, f"tools.{index}")
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        reader = _ItemReader(tools, self.text, self.reasoning)
        messages = [reader.read(item, f"input.{index}") for index, item in enumerate(items)]
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = read_tool_choice(tools, self.tool_choice)
        return Conversation(
            system + read_messages(messages, "input"),
            tools.functions,
            choice,
            self.parallel_tool_calls,
            reader.text.format.reply_schema("text.format"),
            self.chat_template_kwargs,
            effort=reader.reasoning.wanted,
            notes=tools.notes,
        )


class _Item(Fields):
    model_config = Fields.model_config | {"extra": "ignore"}  # clients add their own records


class _Call(_Item):
    name: Name = TOOL_SEARCH
    namespace: Name | None = None
    call_id: str | None = None
    arguments: Any = None
    input: str = ""


class _AddedTools(_Item):
    tools: Tools
    call_id: str | None = None


class _AgentMessage(_Item):
    content: Objects


def _as_plain_part(part: Json) -> Json:
    """Codex passes on what a model wrote as `encrypted_content`. A model here writes plain text."""
    if part.get("type") == "encrypted_content":
        return {"type": "input_text", "text": part.get("encrypted_content")}
    return part


class _ToolChanges(Fields):
    add: Tools = []
    remove: Tools = []
    replace: Tools | None = None


class _Update(_Item):
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions | None = None
    tools: _ToolChanges = _ToolChanges()


@dataclass
class _ItemReader:
    """Holds the tools and the settings, as the items that it has read have left them."""

    tools: Toolset
    text: TextOptions
    reasoning: ReasoningOptions

    def read(self, item: Json, place: str) -> Message | None:
        """Returns the item in a form that `read_messages` takes, or None if it shows nothing."""
        match kind := item.get("type"):
            case "function_call" | "custom_tool_call" | "tool_search_call":
                if kind != "tool_search_call" and "name" not in item:
                    raise ApiError(f"'{place}.name' is required.", f"{place}.name")
                call = _Call.at(item, place)
                is_custom = kind == "custom_tool_call"
                return {
                    "type": "function_call",
                    "call_id": call.call_id,
                    "name": function_name(call.name, call.namespace),
                    "arguments": {CUSTOM_INPUT: call.input} if is_custom else call.arguments,
                }
            case "custom_tool_call_output":
                return item | {"type": "function_call_output"}
            case "tool_search_output":
                found = _AddedTools.at(item, place)
                names = ", ".join(self._add(found.tools, f"{place}.tools"))
                text = f"These tools are now available: {names}" if names else "No tool was found."
                return {"type": "function_call_output", "call_id": found.call_id, "output": text}
            case "agent_message":  # from one of Codex's agents to another
                parts = _AgentMessage.at(item, place).content
                return {"role": "user", "content": [*map(_as_plain_part, parts)]}
            case "additional_tools":
                self._add(_AddedTools.at(item, place).tools, f"{place}.tools")
                return None
            case "configuration_update":
                self._update(_Update.at(item, place), place)
                return None
            case None | "message" | "reasoning" | "function_call_output":
                return item
        raise ApiError(
            f"An item of type {kind!r:.60} is not supported.", f"{place}.type", "invalid_value"
        )

    def _add(self, written: list[Json], place: str) -> list[str]:
        added = (add_tool(self.tools, each, f"{place}.{i}", True) for i, each in enumerate(written))
        return [name for names in added for name in names]

    def _update(self, update: _Update, place: str) -> None:
        self.text = update.text or self.text
        self.reasoning = update.reasoning if update.reasoning.wanted else self.reasoning
        tools, changes, place = self.tools, update.tools, f"{place}.tools"
        if changes.replace is not None:
            tools.keep_only(())
        for reference in changes.remove:
            for name in Reference.at(reference, place).names(tools):
                tools.withdraw(name)
        for entry in changes.replace or changes.add:
            if isinstance(definition := entry.get("definition"), dict):
                add_tool(tools, definition, place, may_replace=True)
            else:
                for name in Reference.at(entry.get("reference"), place).names(tools):
                    tools.restore(name)
