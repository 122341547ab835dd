"""A choice: one sequence's tokens, turned into the text and the tool calls of a reply."""

import json
import uuid
from dataclasses import dataclass
from typing import Literal

from areno.internal import RequestOutput
from areno.plugin import ToolCall
from areno_serve.decoding.vocabulary import Vocabulary
from areno_serve.errors import ApiError
from areno_serve.http.bodies import Body
from areno_serve.http.model import PreparedPrompt


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex[:24]}"


@dataclass(frozen=True)
class Text:
    kind: Literal["reasoning", "content"]
    text: str


@dataclass(frozen=True)
class Call:
    id: str
    index: int
    name: str
    arguments: str


@dataclass(frozen=True)
class Delta:
    """What one token adds to a choice."""

    choice: "Choice"
    parts: list[Text | Call]
    event: RequestOutput
    finish_reason: str | None

    @property
    def is_end_token(self) -> bool:
        return self.event.result is not None and self.event.result.finish_reason == "stop"


class Choice:
    """One of a request's replies, built up token by token."""

    def __init__(
        self, index: int, prompt: PreparedPrompt, body: Body, vocabulary: Vocabulary
    ) -> None:
        self.index, self.prompt = index, prompt
        self.constraint = prompt.constraint.fresh() if prompt.constraint else None
        self.cached_tokens = 0  # of the prompt
        self.events: list[RequestOutput] = []
        self.parts: list[Text | Call] = []
        self.calls: list[Call] = []
        self._starts: list[int] = []  # where each token's text starts
        self.reasoning_tokens = 0
        self.is_cut_short = False
        self.stop_string: str | None = None  # the one that ended the reply
        self.reply_id = ""  # the id that the client sees
        self.finish_reason: str | None = None
        self._body, self._vocabulary = body, vocabulary
        self._reader = prompt.new_reader()
        self._detokenizer = vocabulary.detokenizer(continues_text=not prompt.conversation)
        self._held = ""  # text held back because it may be the start of a stop string

    def text(self, kind: str = "content") -> str:
        return "".join(p.text for p in self.parts if isinstance(p, Text) and p.kind == kind)

    @property
    def in_call(self) -> list[bool]:
        """Returns, for each generated token, whether it lies inside a tool call."""
        return [any(a <= start < b for a, b in self._reader.call_spans) for start in self._starts]

    def take(self, event: RequestOutput) -> Delta:
        if self.constraint and event.result and (fault := self.constraint.fault):
            raise ApiError(f"The schema could not be enforced: {fault}")
        if not self.events:
            self.cached_tokens = event.cached_tokens
        self.events.append(event)
        self._starts.append(self._reader.length)
        reason = event.result.finish_reason if event.result else None
        parts: list[Text | Call] = []
        for part in self._reader.feed(self._decode(event.token, reason), last=bool(reason)):
            if not isinstance(part, ToolCall):
                text = Text(part.kind, part.text)
                parts.append(self._before_stop(text) if text.kind == "content" else text)
                self.reasoning_tokens = (
                    len(self.events) if part.kind == "reasoning" else self.reasoning_tokens
                )
            elif self.calls and self.prompt.one_call_only:
                self.is_cut_short = True
            else:
                parts += [self._release(), self._numbered(part)]
            if self.is_cut_short:
                reason = "stop"
                break
        parts += [self._release()] if reason else []
        parts = [part for part in parts if isinstance(part, Call) or part.text]
        self.parts += parts
        self.finish_reason = "tool_calls" if reason == "stop" and self.calls else reason
        return Delta(self, parts, event, self.finish_reason)

    def _decode(self, token: int, reason: str | None) -> str:
        skips, vocabulary = self._body.skip_special_tokens, self._vocabulary
        skipped = {None: vocabulary.unshown, True: vocabulary.special, False: ()}[skips]
        is_hidden = token in skipped and token not in self.prompt.markers
        is_hidden |= reason == "stop" and not self._body.include_stop_str_in_output
        text = "" if is_hidden else self._detokenizer.add(token)
        return text + self._detokenizer.flush() if reason else text

    def _before_stop(self, part: Text) -> Text:
        """Returns the text before any stop string, and holds back what may be the start of one.

        Stop strings apply only to the content, and not to the reasoning or to a tool call.
        """
        text, stops = self._held + part.text, self._body.stop
        kept = self._body.include_stop_str_in_output
        stops = stops if len(self.events) > self._body.min_tokens else []
        found = {text.index(stop) + kept * len(stop): stop for stop in stops if stop in text}
        end = min(found, default=self._reader.unfinished_marker(text, stops))
        self.stop_string = found.get(end)
        self.is_cut_short, self._held = bool(found), "" if found else text[end:]
        return Text("content", text[:end])

    def _release(self) -> Text:
        text, self._held = self._held, ""
        return Text("content", text)

    def _numbered(self, call: ToolCall) -> Call:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        self.calls.append(Call(new_id("call_"), len(self.calls), call.name, arguments))
        return self.calls[-1]
