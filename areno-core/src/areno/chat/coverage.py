"""A check that the chat template renders every part of a chat.

Searching the rendered text for a message would find "yes" in any other message too. So the chat is
rendered once more with a numbered tag around each piece, and the tags are counted.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from areno.base.errors import ArenoError
from areno.chat.messages import weight_of
from areno.chat.template import ChatTemplate

Note = Callable[[str], None]

_TAG = re.compile(r"zqxj[a-z]\d+[se]")
_CHECKED_ELSEWHERE = (
    "role",
    "content",
    "reasoning_content",
    "tool_calls",
    "tool_call_id",
    "weight",
)


@dataclass(frozen=True)
class _Piece:
    what: str
    tags: tuple[str, ...]
    is_vital: bool  # without it, the row would teach the wrong thing
    may_repeat: bool


class Coverage:
    """Tags the parts of a chat, and then looks for the tags in the rendered text."""

    def __init__(
        self, template: ChatTemplate, note: Note, series: str = "a", strict: bool = False
    ) -> None:
        """`series`, a letter, tells this object's tags from those of another in the same text.
        If `strict`, as for a request, system messages, past replies and tools' schemas are vital
        too, and past reasoning is left to the template, which often drops it by design."""
        self._template, self._note, self._series, self._strict = template, note, series, strict
        self._pieces: list[_Piece] = []

    def message(self, message: Mapping[str, Any], is_trained: bool = False) -> dict[str, Any]:
        role, tagged = message["role"], dict(message)
        if role == "assistant":
            what = "the text of a reply"
            if "tool_calls" in message:
                what += " beside its tool calls"
            is_vital = (is_trained or self._strict) and "tool_calls" not in message
        else:
            what, is_vital = f"a '{role}' message", self._strict or role != "system"
            if weight_of(message):
                self._note(f"Not used: the weight of {what}. Only replies are trained")

        def text(value: str) -> str:
            return self._wrapped(value, what, is_vital)

        content = message["content"]
        tagged["content"] = (
            text(content)
            if isinstance(content, str)
            else [
                part | {"text": text(part["text"])} if "text" in part else part for part in content
            ]
        )
        if (reasoning := message.get("reasoning_content")) and not self._strict:
            whose = "the reasoning of a reply" + ("" if is_trained else " that is not trained")
            tagged["reasoning_content"] = self._wrapped(reasoning, whose, False)
        if calls := message.get("tool_calls"):
            tagged["tool_calls"] = [call | {"function": self._call(call)} for call in calls]
        for key in sorted(
            message.keys() - _CHECKED_ELSEWHERE - ({"name"} if role == "tool" else set())
        ):
            what = f"the field '{key}' of a message"
            if not self._template.mentions(key):
                self._note(_not_shown(what))
            elif key == "name":  # every template for tools has this word
                tagged[key] = self._named(str(message[key]), what, False)
        return tagged

    def tools(self, tools: Sequence[Any] | None) -> list[Any]:
        def tagged(tool: Any) -> Any:
            function = tool.get("function") if isinstance(tool, Mapping) else None
            if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
                return tool
            name = self._named(function["name"], "a tool's schema", self._strict)
            return {**tool, "function": {**function, "name": name}}

        return [*map(tagged, tools or ())]

    def check(self, text: str) -> None:
        """Names each piece that `text` does not show once, and raises if a vital one is absent."""
        found = Counter(_TAG.findall(text.lower()))
        for piece in self._pieces:
            counts = [found[tag] for tag in piece.tags]
            if not any(counts) and piece.is_vital:
                raise ArenoError(
                    f"the chat template does not show {piece.what}. Change the chat, or give "
                    "another --chat-template."
                )
            if not all(counts):
                self._note(_not_shown(f"part of {piece.what}" if any(counts) else piece.what))
            elif max(counts) > 1 and not piece.may_repeat:
                self._note(f"Repeated: {piece.what}, which the chat template shows more than once")

    def _call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if isinstance(arguments, Mapping):
            what = "the arguments of its tool calls"
            arguments = {self._named(str(key), what, True): v for key, v in arguments.items()}
        return {"name": self._named(name, "all its tool calls", True), "arguments": arguments}

    def _wrapped(self, text: str, what: str, is_vital: bool) -> str:
        if not text.strip():
            return text
        start, end = self._tag("s"), self._tag("e")
        self._pieces.append(_Piece(what, (start, end), is_vital, may_repeat=False))
        return start + text + end

    def _named(self, name: str, what: str, is_vital: bool) -> str:
        self._pieces.append(_Piece(what, (tag := self._tag("e"),), is_vital, may_repeat=True))
        return name + tag

    def _tag(self, side: str) -> str:
        """Returns the next piece's tag. No escaping or trimming changes letters and digits."""
        return f"zqxj{self._series}{len(self._pieces)}{side}"


def _not_shown(what: str) -> str:
    return f"Not used: {what}, which the chat template does not show"
