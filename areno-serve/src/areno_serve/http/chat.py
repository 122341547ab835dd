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
    Message,
    ReasoningOptions,
    read_messages,
)
from areno_serve.errors import ApiError
from areno_serve.fields import Json
from areno_serve.http.bodies import (
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_TOP_LOGPROBS,
    Body,
    TemplateOptions,
    Tools,
)
from areno_serve.http.callers import Caller
from areno_serve.http.choice import Call, Choice, Delta, Text
from areno_serve.http.exchange import Exchange
from areno_serve.http.generation import Generation
from areno_serve.http.openai_tools import add_tool, flattened, read_tool_choice
from areno_serve.toolset import CUSTOM_INPUT, Toolset, custom_input

_CHUNK = "chat.completion.chunk"


class ChatBody(Body):
    ignored = Body.ignored | {"verbosity", "prediction"}
    neutral: ClassVar = Body.neutral | {
        "modalities": (["text"],),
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
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] = {"type": "text"}
    chat_template_kwargs: TemplateOptions = {}
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()  # as OpenRouter's clients send it
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def conversation(self, tools: Toolset) -> Conversation:
        """Reads the chat, and fills `tools` with those that it offers."""
        inner = self.response_format.get("json_schema")
        flat = (inner if isinstance(inner, dict) else {}) | self.response_format
        try:
            schema = Format.model_validate(flat).reply_schema("response_format")
        except ValueError as error:
            raise ApiError(
                "'response_format' is not text, json_object or json_schema.", "response_format"
            ) from error
        for index, tool in enumerate(self.tools):
            add_tool(tools, _flat_tool(tool), f"tools.{index}")
        choice = read_tool_choice(tools, _flat_tool(self.tool_choice))
        return Conversation(
            read_messages([*map(_with_custom_calls_as_functions, self.messages)], "messages"),
            tools.functions,
            choice,
            self.parallel_tool_calls,
            schema,
            self.chat_template_kwargs,
            self._ending(),
            self.reasoning_effort or self.reasoning.wanted,
            notes=tools.notes,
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


def _flat_tool(written: Any) -> Any:
    """Returns a tool or a tool choice in the form of the Responses API."""
    match flat := flattened(written):
        case {"type": "custom", "format": form}:
            return flat | {"format": flattened(form)}
        case {"type": "allowed_tools", "tools": list(tools)}:
            return flat | {"tools": [*map(flattened, tools)]}
    return flat


def _with_custom_calls_as_functions(message: Message) -> Message:
    def as_function(call: Any) -> Any:
        match call:
            case {"type": "custom", "custom": {"name": name, "input": text}}:
                return {"id": call.get("id"), "name": name, "arguments": {CUSTOM_INPUT: text}}
        return call

    calls = message.get("tool_calls")
    return (
        message | {"tool_calls": [*map(as_function, calls)]} if isinstance(calls, list) else message
    )


class ChatCompletion(Exchange):
    id_prefix = "chatcmpl-"
    body: ChatBody

    def __init__(self, raw: bytes, caller: Caller) -> None:
        super().__init__()
        self.body = body = ChatBody.read(raw, caller.overridden)
        caller = caller.of_model(body.model)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        limit, top = body.max_completion_tokens or body.max_tokens, body.top_logprobs
        self._tools = Toolset()
        prompts = [caller.prompt(caller.model.readable(body.conversation(self._tools)))]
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
                call = _call(part, self._tools)
                change.setdefault("tool_calls", []).append({"index": part.index} | call)
        # A token's log-prob goes out at once, even while its text is held back.
        entries = (
            [self._entry(delta.event)] if self.body.logprobs and not delta.is_end_token else []
        )
        self._logprobs[delta.choice.index] += () if self.body.stream else entries
        if change or entries:
            yield self._chunk(delta.choice, change, entries)
        if delta.finish_reason:
            yield self._chunk(delta.choice, {}, finish_reason=delta.finish_reason)

    def ping(self) -> Iterable[Json]:
        return [self._chunk(self.generation.unfinished_choice, {"content": ""})]

    def closing(self) -> Iterable[Json]:
        return [self.envelope(_CHUNK, [], usage=True)] * self.body.stream_options.include_usage

    def whole(self) -> Json:
        choices = [
            {
                "index": choice.index,
                "message": message_of(choice, self._tools),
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


def message_of(choice: Choice, tools: Toolset | None = None) -> Json:
    """Returns the reply. Without `tools`, every call is a function's, as the model wrote it."""
    calls = [_call(call, tools) for call in choice.calls]
    others = {"reasoning_content": choice.text("reasoning"), "tool_calls": calls}
    content = choice.text() or (None if calls else "")
    return {"role": "assistant", "content": content} | {k: v for k, v in others.items() if v}


def _call(call: Call, tools: Toolset | None) -> Json:
    if tools and tools[call.name].kind == "custom":
        custom = {"name": call.name, "input": custom_input(call.arguments)}
        return {"id": call.id, "type": "custom", "custom": custom}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
