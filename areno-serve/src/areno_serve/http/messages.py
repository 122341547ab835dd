"""Anthropic's /v1/messages, and its token counting."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from areno_serve.errors import ApiError, PromptTooLong
from areno_serve.fields import Json
from areno_serve.http.callers import Caller
from areno_serve.http.choice import Call, Delta, Text
from areno_serve.http.exchange import Exchange
from areno_serve.http.generation import Generation
from areno_serve.http.messages_body import MessagesBody

# Nothing checks it, but LiteLLM drops a thinking block whose signature is empty from the history.
_SIGNATURE = "unsigned"
# Claude Code gives up on a stream that has had only pings for 10 minutes. So every two minutes,
# an empty delta takes a ping's place.
_PINGS_PER_DELTA = 24
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def count_tokens(raw: bytes, caller: Caller) -> Json:
    body = MessagesBody.read(raw, caller.overridden)
    model = caller.of_model(body.model).model
    conversation = model.readable(body.conversation())
    tokens = model.chat.encode_rendered(model.render(conversation))  # it may exceed the context
    return {"input_tokens": len(model.with_images(tokens, conversation))}


def error_body(error: ApiError) -> Json:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    message = str(error)
    if isinstance(error, PromptTooLong):  # at these words, Claude Code compacts its history
        sizes = f"{error.tokens} tokens > {error.context - 1} maximum"
        message = f"prompt is too long: {sizes}. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


class Messages(Exchange):
    id_prefix, ends_with_done = "msg_", False
    body: MessagesBody

    def __init__(self, raw: bytes, caller: Caller) -> None:
        super().__init__()
        body = MessagesBody.read(raw, caller.overridden)
        caller = caller.of_model(body.model)
        self.body = body = body.model_copy(update={"stop": [*body.stop, *body.stop_sequences]})
        prompts = [caller.prompt(caller.model.readable(body.conversation()))]
        self.generation = Generation(caller, body, prompts, body.max_tokens)
        self._pings = 0
        self._blocks: list[Json] = []
        self._is_open = False  # the last block has had no content_block_stop

    async def opening(self) -> Iterable[Json]:
        return [{"type": "message_start", "message": self.whole()}]

    def events(self, delta: Delta) -> Iterator[Json]:
        for part in delta.parts:
            yield from self._text(part) if isinstance(part, Text) else self._call(part)
        if delta.finish_reason:
            yield from self._close()

    def ping(self) -> Iterable[Json]:
        self._pings += 1
        if self._pings % _PINGS_PER_DELTA:
            return [{"type": "ping"}]
        prompt = self.generation.prompts[0]
        is_thinking = self._blocks[-1]["type"] == "thinking" if self._blocks else prompt.may_think
        return self._text(Text("reasoning" if is_thinking else "content", ""))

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
            if self._blocks[-1]["type"] == "thinking":
                self._blocks[-1]["signature"] = _SIGNATURE
                yield self._event(
                    "delta", delta={"type": "signature_delta", "signature": _SIGNATURE}
                )
            yield self._event("stop")

    def _event(self, what: str, **fields: Any) -> Json:
        return {"type": f"content_block_{what}", "index": len(self._blocks) - 1, **fields}
