"""/v1/responses. It is stateless, so each request brings its whole history."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from areno_serve.conversation import (
    Conversation,
    Format,
    Function,
    NamedTool,
    ReasoningOptions,
    read_messages,
)
from areno_serve.errors import ApiError
from areno_serve.fields import Fields
from areno_serve.http.bodies import MAX_MESSAGES, MAX_TOOLS, Body, TemplateOptions
from areno_serve.http.callers import Caller
from areno_serve.http.choice import Call, Delta, Text, new_id
from areno_serve.http.exchange import Exchange, Json
from areno_serve.http.generation import Generation


class ResponseTool(Function):
    neutral: ClassVar = {"defer_loading": (False,)}
    type: Literal["function"]


class TextOptions(Fields):
    neutral: ClassVar = {"verbosity": ("medium",)}
    format: Format = Format.model_validate({"type": "text"})


class ResponseBody(Body):
    neutral: ClassVar = Body.neutral | {
        "include": ([], ["reasoning.encrypted_content"]),
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
    }

    input: str | Annotated[list[dict[str, Any]], Field(max_length=MAX_MESSAGES)] = Field(
        min_length=1
    )
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[ResponseTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ResponseTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    chat_template_kwargs: TemplateOptions = {}
    reasoning: ReasoningOptions = ReasoningOptions()

    def conversation(self) -> Conversation:
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = system + read_messages(items, "input")
        choice = self.tool_choice
        return Conversation(
            messages,
            list(self.tools),
            NamedTool(choice.name) if isinstance(choice, ResponseTool) else choice,
            self.parallel_tool_calls,
            self.text.format.reply_schema("text.format"),
            self.chat_template_kwargs,
            effort=self.reasoning.wanted,
        )


class Response(Exchange):
    id_prefix, ends_with_done = "resp_", False
    body: ResponseBody

    def __init__(self, raw: bytes, caller: Caller) -> None:
        super().__init__()
        self.body = body = ResponseBody.read(raw, caller.overridden)
        prompts = [caller.prompt(body.conversation())]
        self.generation = Generation(caller, body, prompts, body.max_output_tokens)
        self._numbers = count()
        self._items: list[Json] = []
        self._open: Json | None = None  # the text part being written

    async def opening(self) -> Iterable[Json]:
        return [self._event(kind, response=self.whole()) for kind in ("created", "in_progress")]

    def events(self, delta: Delta) -> Iterator[Json]:
        for part in delta.parts:
            yield from self._text(part) if isinstance(part, Text) else self._call(part)
        if delta.finish_reason:
            if not self._items:
                yield from self._text(Text("content", ""))
            yield from self._close("incomplete" if delta.finish_reason == "length" else "completed")

    def closing(self) -> Iterable[Json]:
        return [self._event((whole := self.whole())["status"], response=whole)]

    def failure(self, error: ApiError) -> Json:
        fields = {key: error.body()["error"][key] for key in ("code", "message", "param")}
        return error.body() | fields | {"type": "error", "sequence_number": next(self._numbers)}

    def whole(self) -> Json:
        body, reason = self.body, self.generation.choices[0].finish_reason
        prompt, cached, generated, reasoning = self.generation.token_counts()
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + generated,
        }
        echoed = {
            "instructions",
            "max_output_tokens",
            "parallel_tool_calls",
            "temperature",
            "top_p",
            "tools",
        }
        choice = body.tool_choice
        return body.model_dump(include=echoed) | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": body.model or self.generation.caller.model.name,
            "status": {None: "in_progress", "length": "incomplete"}.get(reason, "completed"),
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "error": None,
            "output": list(self._items),
            "tool_choice": choice
            if isinstance(choice, str)
            else choice.model_dump(include={"type", "name"}),
            "usage": usage if reason else None,
        }

    def _text(self, text: Text) -> Iterator[Json]:
        kind = "output_text" if text.kind == "content" else "reasoning_text"
        if not self._open or self._open["type"] != kind:
            part: Json = {"type": kind, "text": ""}
            if kind == "output_text":
                part |= {"annotations": [], "logprobs": []}
                yield from self._begin("msg_", type="message", role="assistant", content=[])
            else:
                yield from self._begin("rs_", type="reasoning", summary=[], content=[])
            self._open = part
            self._items[-1]["content"] = [part]
            yield self._within("content_part.added", content_index=0, part=dict(part))
        self._open["text"] += text.text
        yield self._within(f"{kind}.delta", content_index=0, delta=text.text, logprobs=[])

    def _call(self, call: Call) -> Iterator[Json]:
        yield from self._begin(
            "fc_", type="function_call", call_id=call.id, name=call.name, arguments=""
        )
        self._items[-1]["arguments"] = call.arguments
        yield self._within("function_call_arguments.delta", delta=call.arguments)
        yield self._within("function_call_arguments.done", name=call.name, arguments=call.arguments)
        yield from self._close("completed")

    def _begin(self, prefix: str, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        self._items.append({"id": new_id(prefix), "status": "in_progress", **fields})
        yield self._about_item("added")

    def _close(self, status: str) -> Iterator[Json]:
        if part := self._open:
            yield self._within(
                f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[]
            )
            yield self._within("content_part.done", content_index=0, part=part)
            self._open = None
        if self._items and self._items[-1]["status"] == "in_progress":
            self._items[-1]["status"] = status
            yield self._about_item("done")

    def _about_item(self, what: str) -> Json:
        index = len(self._items) - 1
        return self._event(f"output_item.{what}", output_index=index, item=dict(self._items[-1]))

    def _within(self, kind: str, **fields: Any) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
