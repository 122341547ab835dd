"""/v1/responses. It is stateless, so each request brings its whole history."""

import json
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from areno_serve.errors import ApiError
from areno_serve.fields import Json
from areno_serve.http.callers import Caller
from areno_serve.http.choice import Call, Delta, Text, new_id
from areno_serve.http.exchange import Exchange
from areno_serve.http.generation import Generation
from areno_serve.http.responses_body import ResponseBody
from areno_serve.toolset import Toolset, custom_input


class Response(Exchange):
    id_prefix, ends_with_done = "resp_", False
    body: ResponseBody

    def __init__(self, raw: bytes, caller: Caller) -> None:
        super().__init__()
        self.body = body = ResponseBody.read(raw, caller.overridden)
        caller = caller.of_model(body.model)
        self._tools = Toolset()
        prompts = [caller.prompt(caller.model.readable(body.conversation(self._tools)))]
        limit = 0 if body.prompt_cache_options.prewarm else body.max_output_tokens
        self.generation = Generation(caller, body, prompts, limit)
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

    def ping(self) -> Iterable[Json]:
        return [self._event("in_progress", response=self.whole())]

    def closing(self) -> Iterable[Json]:
        return [self._event((whole := self.whole())["status"], response=whole)]

    def failure(self, error: ApiError) -> Json:
        fields = {key: error.body()["error"][key] for key in ("code", "message", "param")}
        return error.body() | fields | {"type": "error", "sequence_number": next(self._numbers)}

    def whole(self) -> Json:
        body, reason = self.body, self.generation.choices[0].finish_reason
        reason = "stop" if reason and body.prompt_cache_options.prewarm else reason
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
            "tool_choice",
        }
        return body.model_dump(include=echoed) | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": body.model or self.generation.caller.model.name,
            "status": {None: "in_progress", "length": "incomplete"}.get(reason, "completed"),
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "error": None,
            "output": list(self._items),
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
        tool = self._tools[call.name]
        named = {"call_id": call.id, "name": tool.name}
        named |= {"namespace": tool.namespace} if tool.namespace else {}
        if tool.kind == "tool_search":
            search = {"call_id": call.id, "arguments": json.loads(call.arguments)}
            yield from self._begin("ts_", type="tool_search_call", execution="client", **search)
        elif tool.kind == "custom":
            yield from self._begin("ctc_", type="custom_tool_call", **named, input="")
            self._items[-1]["input"] = text = custom_input(call.arguments)
            yield self._within("custom_tool_call_input.delta", delta=text)
            yield self._within("custom_tool_call_input.done", input=text)
        else:
            yield from self._begin("fc_", type="function_call", **named, arguments="")
            self._items[-1]["arguments"] = text = call.arguments
            yield self._within("function_call_arguments.delta", delta=text)
            yield self._within("function_call_arguments.done", name=tool.name, arguments=text)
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
