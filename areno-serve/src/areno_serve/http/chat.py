"""/v1/chat/completions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field

from areno.internal import RequestOutput
from areno_serve.conversation import (
    Conversation,
    Effort,
    Ending,
    Format,
    Function,
    NamedTool,
    ReasoningOptions,
    read_messages,
)
from areno_serve.errors import ApiError
from areno_serve.fields import Fields
from areno_serve.http.bodies import (
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_TOOLS,
    MAX_TOP_LOGPROBS,
    Body,
    TemplateOptions,
)
from areno_serve.http.callers import Caller
from areno_serve.http.choice import Call, Choice, Delta, Text
from areno_serve.http.exchange import Exchange, Json
from areno_serve.http.generation import Generation

_CHUNK = "chat.completion.chunk"


class ChatTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(Body):
    neutral: ClassVar = Body.neutral | {
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "add_special_tokens": (False,),
        "echo": (False,),
        "include_reasoning": (True,),
    }

    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[ChatTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ChatTool = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] = {"type": "text"}
    chat_template_kwargs: TemplateOptions = {}
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()  # as OpenRouter's clients send it
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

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
            read_messages(self.messages, "messages"),
            [tool.function for tool in self.tools],
            NamedTool(choice.function.name) if isinstance(choice, ChatTool) else choice,
            self.parallel_tool_calls,
            schema,
            self.chat_template_kwargs,
            self._ending(),
            self.reasoning_effort or self.reasoning.wanted,
        )

    def _ending(self) -> Ending:
        if not self.continue_final_message:
            return "nothing" if self.add_generation_prompt is False else "new reply"
        if self.add_generation_prompt:
            raise ApiError(
                "'continue_final_message' and 'add_generation_prompt' cannot both be true.",
                "continue_final_message",
            )
        return "open message"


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
        entries = (
            [self._entry(delta.event)] if self.body.logprobs and not delta.is_end_token else []
        )
        self._logprobs[delta.choice.index] += () if self.body.stream else entries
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
    others = {"reasoning_content": choice.text("reasoning"), "tool_calls": calls}
    content = choice.text() or (None if calls else "")
    return {"role": "assistant", "content": content} | {k: v for k, v in others.items() if v}


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
