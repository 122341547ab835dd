"""Anthropic's /v1/messages, and its token counting."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from areno_serve.conversation import (
    Conversation,
    Effort,
    Format,
    Function,
    Message,
    NamedTool,
    ReasoningOptions,
    read_messages,
)
from areno_serve.errors import ApiError
from areno_serve.fields import Fields, Name
from areno_serve.http.bodies import MAX_MESSAGES, MAX_TOOLS, Body, Stop
from areno_serve.http.callers import Caller
from areno_serve.http.choice import Call, Delta, Text
from areno_serve.http.exchange import Exchange, Json
from areno_serve.http.generation import Generation

# Some clients put this line in the system prompt. It changes with each request, so no turn would
# continue the one before it.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class MessagesTool(Fields):
    ignored = frozenset({"cache_control", "eager_input_streaming"})
    neutral: ClassVar = {"defer_loading": (False,), "input_examples": ([],)}
    type: Literal["custom"] = "custom"
    name: Name = Field(min_length=1)
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    ignored = frozenset({"budget_tokens", "display"})
    type: Literal["enabled", "adaptive", "disabled"]


class OutputConfig(Fields):
    effort: Effort | None = None
    format: Format = Format.model_validate({"type": "text"})


class MessagesBody(Body):
    ignored = Body.ignored | {"cache_control", "context_management", "inference_geo", "speed"}

    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] = ""
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: list[Stop] = Field([], max_length=16)
    tools: list[MessagesTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()

    def conversation(self) -> Conversation:
        messages, choice = (
            self._system() + read_messages(self.messages, "messages"),
            self.tool_choice,
        )
        tools = [
            Function(
                parameters=tool.input_schema, **tool.model_dump(exclude={"type", "input_schema"})
            )
            for tool in self.tools
        ]
        enabled = self.thinking.type != "disabled" if self.thinking else None
        kinds: dict[str, Any] = {"any": "required", "tool": NamedTool(choice.name)}
        return Conversation(
            messages,
            tools,
            kinds.get(choice.type, choice.type),
            not choice.disable_parallel_tool_use,
            self.output_config.format.reply_schema("output_config.format"),
            ending="open message" if messages[-1]["role"] == "assistant" else "new reply",
            effort=ReasoningOptions(effort=self.output_config.effort, enabled=enabled).wanted,
        )

    def _system(self) -> list[Message]:
        if not self.system:
            return []
        message = read_messages([{"role": "system", "content": self.system}], "system")[-1]
        if message["role"] != "system" or not isinstance(message["content"], str):
            raise ApiError("'system' can hold only text.", "system")
        text = _BILLING_LINE.sub("", message["content"])
        return [{"role": "system", "content": text}] if text.strip() else []


def count_tokens(raw: bytes, caller: Caller) -> Json:
    conversation = MessagesBody.read(raw, caller.overridden).conversation()
    model = caller.model
    tokens = model.chat.encode_rendered(model.render(conversation))  # it may exceed the context
    return {"input_tokens": len(model.with_images(tokens, conversation))}


def error_body(error: ApiError) -> Json:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class Messages(Exchange):
    id_prefix, ends_with_done = "msg_", False
    body: MessagesBody

    def __init__(self, raw: bytes, caller: Caller) -> None:
        super().__init__()
        body = MessagesBody.read(raw, caller.overridden)
        self.body = body = body.model_copy(update={"stop": [*body.stop, *body.stop_sequences]})
        prompts = [caller.prompt(body.conversation())]
        self.generation = Generation(caller, body, prompts, body.max_tokens)
        self._blocks: list[Json] = []
        self._is_open = False  # the last block has had no content_block_stop

    async def opening(self) -> Iterable[Json]:
        return [{"type": "message_start", "message": self.whole()}]

    def events(self, delta: Delta) -> Iterator[Json]:
        for part in delta.parts:
            yield from self._text(part) if isinstance(part, Text) else self._call(part)
        if delta.finish_reason:
            yield from self._close()

    def closing(self) -> Iterable[Json]:
        whole = self.whole()
        ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        return [
            {"type": "message_delta", "delta": ending, "usage": whole["usage"]},
            {"type": "message_stop"},
        ]

    def failure(self, error: ApiError) -> Json:
        return error_body(error)

    def whole(self) -> Json:
        choice = self.generation.choices[0]
        prompt, cached, generated, _ = self.generation.token_counts()
        reason = "stop_sequence" if choice.stop_string else None
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.body.model or self.generation.caller.model.name,
            "content": [*self._blocks],
            "stop_reason": reason or _STOP_REASONS.get(choice.finish_reason or ""),
            "stop_sequence": choice.stop_string,
            # Here the input tokens are those that were not cached.
            "usage": {
                "input_tokens": prompt - cached,
                "cache_read_input_tokens": cached,
                "cache_creation_input_tokens": 0,
                "output_tokens": generated,
            },
        }

    def _text(self, text: Text) -> Iterator[Json]:
        kind = "text" if text.kind == "content" else "thinking"
        if not (self._is_open and self._blocks[-1]["type"] == kind):
            unsigned = {"signature": ""} if kind == "thinking" else {}
            yield from self._begin({"type": kind, kind: "", **unsigned})
        self._blocks[-1][kind] += text.text
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: text.text})

    def _call(self, call: Call) -> Iterator[Json]:
        yield from self._begin({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
        self._blocks[-1]["input"] = json.loads(call.arguments)
        yield self._event(
            "delta", delta={"type": "input_json_delta", "partial_json": call.arguments}
        )
        yield from self._close()

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(dict(block))
        self._is_open = True
        yield self._event("start", content_block=block)

    def _close(self) -> Iterator[Json]:
        if self._is_open:
            self._is_open = False
            yield self._event("stop")

    def _event(self, what: str, **fields: Any) -> Json:
        return {"type": f"content_block_{what}", "index": len(self._blocks) - 1, **fields}
