"""This module implements /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from areno.internal import RequestOutput, Text
from areno_serve.bodies import MAX_CHOICES, MAX_TOP_LOGPROBS, Body, Fields
from areno_serve.callers import Caller
from areno_serve.choice import Call, Choice, Delta
from areno_serve.conversation import (
    Content,
    Conversation,
    Format,
    Function,
    NamedTool,
    past_call,
    turn,
)
from areno_serve.errors import ApiError
from areno_serve.exchange import Exchange, Json
from areno_serve.generation import Generation

_CHUNK = "chat.completion.chunk"


class _Lenient(Fields):
    """These fields ignore unknown keys, because clients send replies back with additions."""

    model_config = ConfigDict(extra="ignore")


class Called(_Lenient):
    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(_Lenient):
    id: str | None = None
    function: Called


class ChatMessage(_Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] = []
    tool_call_id: str | None = None
    refusal: str = ""
    function_call: None = None  # the old form of `tool_calls`

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role == "assistant" and isinstance(self.content, list):
            raise ValueError("an assistant message cannot have images")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs 'content'")
        return self

    def for_template(self) -> Json:
        calls = [past_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        others = self.model_dump(include={"name", "reasoning_content", "tool_call_id"})
        return turn(self.role, self.content or self.refusal, tool_calls=calls, **others)


class ChatTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(Body):
    neutral: ClassVar = {"modalities": (["text"],), "verbosity": ("medium",)}

    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[ChatTool] = []
    tool_choice: Literal["auto", "none", "required"] | ChatTool = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] = {"type": "text"}
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        inner = self.response_format.get("json_schema")
        flat = (inner if isinstance(inner, dict) else {}) | self.response_format
        try:
            schema = Format.model_validate(flat).reply_schema("response_format")
        except ValueError as error:
            raise ApiError(
                "'response_format' is not text, json_object or json_schema.", "response_format"
            ) from error
        choice = self.tool_choice
        return Conversation(
            [message.for_template() for message in self.messages],
            [tool.function for tool in self.tools],
            NamedTool(choice.function.name) if isinstance(choice, ChatTool) else choice,
            self.parallel_tool_calls,
            schema,
            self.chat_template_kwargs,
        )


class ChatCompletion(Exchange):
    id_prefix = "chatcmpl-"
    body: ChatBody

    def __init__(self, raw: bytes, caller: Caller) -> None:
        super().__init__()
        self.body = body = ChatBody.read(raw, caller.overridden)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        limit, top = body.max_completion_tokens or body.max_tokens, body.top_logprobs
        prompts = [caller.prompt(body.conversation())]
        self.generation = Generation(
            caller, body, prompts, limit, body.n, top if body.logprobs else None
        )
        self._logprobs: dict[int, list[Json]] = defaultdict(list)

    async def opening(self) -> Iterable[Json]:
        return [
            self._chunk(c, {"role": "assistant", "content": ""}) for c in self.generation.choices
        ]

    def events(self, delta: Delta) -> Iterator[Json]:
        change: Json = {}
        for part in delta.parts:
            if isinstance(part, Text):
                key = "content" if part.kind == "content" else "reasoning_content"
                change[key] = change.get(key, "") + part.text
            else:
                change.setdefault("tool_calls", []).append({"index": part.index} | _call(part))
        # A token's log-prob goes out at once, even while its text is held back.
        entries = [self._entry(delta.event)] if self.body.logprobs and delta.event else []
        self._logprobs[delta.choice.index] += entries
        if change or entries:
            yield self._chunk(delta.choice, change, entries)
        if delta.finish_reason:
            yield self._chunk(delta.choice, {}, finish_reason=delta.finish_reason)

    def closing(self) -> Iterable[Json]:
        return [self.envelope(_CHUNK, [], usage=True)] * self.body.stream_options.include_usage

    def whole(self) -> Json:
        choices = [
            {
                "index": choice.index,
                "message": message_of(choice),
                "logprobs": {"content": self._logprobs[choice.index]}
                if self.body.logprobs
                else None,
                "finish_reason": choice.finish_reason,
            }
            for choice in self.generation.choices
        ]
        extras = self.generation.caller.extras(self.generation.choices[0])
        return self.envelope("chat.completion", choices, usage=True) | extras

    def _chunk(
        self,
        choice: Choice,
        change: Json,
        entries: list[Json] | None = None,
        finish_reason: str | None = None,
    ) -> Json:
        fields = {"delta": change, "logprobs": {"content": entries} if entries else None}
        return self.envelope(
            _CHUNK, [{"index": choice.index, "finish_reason": finish_reason} | fields]
        )

    def _entry(self, event: RequestOutput) -> Json:
        vocabulary = self.generation.caller.model.vocabulary

        def entry(token: int, logprob: float) -> Json:
            data = list(vocabulary.bytes_of(token))
            return {"token": vocabulary.text_of(token), "logprob": logprob, "bytes": data}

        assert event.top_logprobs is not None
        top = [entry(*pair) for pair in event.top_logprobs.top]
        return entry(event.token, event.top_logprobs.logprob) | {"top_logprobs": top}


def message_of(choice: Choice) -> Json:
    calls = [*map(_call, choice.calls)]
    message = turn(
        "assistant", choice.text(), reasoning_content=choice.text("reasoning"), tool_calls=calls
    )
    return message | {"content": None} if calls and not message["content"] else message


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
