"""Rendering with a tokenizer's chat template, and probes of how that template behaves.

The code knows no template's markup. Each property renders a small chat, and reads the result.
"""

import inspect
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from areno.base.errors import ArenoError
from areno.chat.images import kind_of, source_of
from areno.chat.late_system import fold_late_systems, joined
from areno.chat.quoting import quote_marks, quoted
from areno.chat.replies import opens_reasoning, reasoning_markers, reply_in
from areno.chat.thinking import ThinkingOptions
from areno.chat.tool_parsers import Markers, ToolParser, choose_parser

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = Sequence[Mapping[str, Any]]

_RULE = {"role": "system", "content": "probe rule"}
_QUESTION = {"role": "user", "content": "probe question"}
_REPLY = {"role": "assistant", "content": "probe reply"}
_FUNCTION = {"name": "probe_tool", "arguments": {"key": "probe value"}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "probecall", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "tool_call_id": "probecall", "content": "probe result"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "probe_tool", "description": "A tool.", "parameters": _SCHEMA},
    }
]


class ChatTemplate:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        eos_ids: Iterable[int] = (),
        placeholders: Sequence[str] = (),
    ) -> None:
        self._tokenizer, self._placeholders = tokenizer, placeholders
        self._eos_ids = frozenset(eos_ids)

    @property
    def text(self) -> str:
        """Returns the Jinja source of the template that renders tools, or "" if there is none."""
        return self._tokenizer.get_chat_template(tools=[]) if self._tokenizer.chat_template else ""

    def mentions(self, name: str) -> bool:
        return name in self._words

    def render(
        self,
        messages: Messages,
        tools: Sequence[Any] | None,
        options: Mapping[str, Any],
        **how: bool,
    ) -> str:
        """Renders messages that `read_chat` has read. `how` goes to `apply_chat_template`."""
        if not self._tokenizer.chat_template:
            raise ArenoError(
                "The model has no chat template. Give --chat-template, or plain text with no "
                "system prompt."
            )
        if reserved := self.reserved_options & options.keys():
            raise ArenoError(f"'{min(reserved)}' cannot be set in chat_template_kwargs.")
        systems = list(takewhile(lambda message: message["role"] == "system", messages))
        if len(systems) > 1 and not self._shows_two_systems:
            messages, systems = [joined(systems), *messages[len(systems) :]], systems[:1]
        if any(message["role"] == "system" for message in messages[len(systems) :]):
            messages = fold_late_systems(messages, *self._late_system_support)
        markers = {"assistant": self._quoted_in_replies}
        messages = [quoted(dict(m), markers.get(m["role"], self._turn_markers)) for m in messages]
        tools = quoted([*(tools or ())], self._turn_markers)
        return self._apply(messages, tools, self._needs_parts, **how, **options)

    @cached_property
    def reserved_options(self) -> set[str]:
        """Returns the names that would go to `transformers`. One of them replaces the template."""
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {*arguments, "messages", "conversations", "self"} - {"documents"}

    @cached_property
    def shows_tools(self) -> bool:
        return "probe_tool" in self._probe([_QUESTION], _TOOLS)

    @cached_property
    def shows_calls(self) -> bool:
        text = self._probe([_QUESTION, _CALL, _RESULT], _TOOLS)
        return "probe value" in text and "probe result" in text

    @cached_property
    def thinking(self) -> Markers | None:
        """Returns the markers around reasoning, unless there are none, or reasoning is a message
        of its own that ends as any other does."""
        markers = reasoning_markers(self.text, choose_parser(self.text))
        after_question = self._probe([_QUESTION]).partition(_QUESTION["content"])[2]
        return None if markers and after_question.startswith(markers[1]) else markers

    @cached_property
    def thinking_options(self) -> ThinkingOptions:
        prompt = partial(self._probe, [_QUESTION], None, add_generation_prompt=True)
        names = self._words - self.reserved_options
        return ThinkingOptions(prompt, self.text, names, self.thinking)

    @cached_property
    def thinking_switch(self) -> dict[str, Any]:
        """Returns the option that lets the model reason, where the default does not."""
        prompt = self._probe([_QUESTION], add_generation_prompt=True)
        reasoned = self._probe([_QUESTION, _REPLY | {"reasoning_content": "probe thought"}])
        if reasoned.startswith(prompt) and "probe thought" in reasoned:
            return {}
        for name, (on, _) in self.thinking_options.switches.items():
            if self._probe([_QUESTION], None, add_generation_prompt=True, **{name: on}) != prompt:
                return {name: on}
        return {}

    @cached_property
    def opens_reasoning_after_result(self) -> bool:
        prompt = self._probe([_QUESTION, _CALL, _RESULT], _TOOLS, add_generation_prompt=True)
        return bool(self.thinking and opens_reasoning(prompt, self.thinking))

    @cached_property
    def reply_frame(self) -> list[str]:
        """Returns the markers that the template itself writes around the text of each reply."""
        prompt = self.before_reasoning(self._probe([_QUESTION], add_generation_prompt=True))
        turn = self._probe([_QUESTION, _REPLY])
        reply = self.stop_marker.split(turn[len(prompt) :])[0] if turn.startswith(prompt) else ""
        return self._turn_markers.findall(reply)

    def bare_reply(self, text: str, parser: ToolParser | None, is_open: bool = False) -> str:
        """Returns sampled text without its reasoning, and without the markup that frames it."""
        reply = reply_in(text, (parser or ToolParser).thinking, is_open)
        for marker in (*(parser or ToolParser).hidden_markers, *self.reply_frame):
            reply = reply.replace(marker, "")
        return reply.strip()

    @cached_property
    def reply_header(self) -> str:
        """Returns the text that opens the assistant's turn, without any markers of reasoning."""
        prompt = self.before_reasoning(self._probe([_QUESTION], add_generation_prompt=True))
        history = os.path.commonprefix([prompt, self._probe([_QUESTION])])  # noqa: RUF071
        return prompt[len(history) :] or prompt.rpartition(_QUESTION["content"])[2]

    def before_reasoning(self, prompt: str) -> str:
        """Returns `prompt` without the open or empty reasoning block that it may end with."""
        stem = prompt
        for marker in reversed(self.thinking or ()):
            if stem.rstrip().endswith(marker.rstrip()):
                stem = stem.rstrip().removesuffix(marker.rstrip())
        return stem

    def is_rendered(self, prompt: str) -> bool:
        """Returns whether a text was rendered by its author, and does not just quote markers."""
        if not self._turn_markers.search(prompt):
            return False
        return (
            bool(self._turn_markers.match(prompt.lstrip())) or self.reply_header.strip() in prompt
        )

    @cached_property
    def stop_marker(self) -> re.Pattern[str]:
        """Returns a pattern for a stop token in rendered text. It does not match a quoted one."""
        return re.compile(f"(?<!{quote_marks()[0]})(?:{_any_of(self._stop_texts)})")

    @cached_property
    def after_reply(self) -> str:
        """Returns the text after a reply. Where turns have no end, it opens the next user turn."""
        last = self._probe([_QUESTION, _REPLY]).partition(_REPLY["content"])[2]
        return last if last.strip() else self._between(_REPLY["content"], _REPLY, _QUESTION)

    def stop_after(self, is_call: bool) -> str:
        """Returns the stop token that follows a reply or a call, or else the tokenizer's own."""
        following = self._between("probe value", _CALL, _RESULT) if is_call else ""
        found = self.stop_marker.search(following + self.after_reply)
        return found[0] if found else self._tokenizer.eos_token or ""

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self.text))

    @cached_property
    def _stop_texts(self) -> list[str]:
        added = self._tokenizer.added_tokens_decoder
        return [added[token].content for token in self._eos_ids if token in added]

    @cached_property
    def _turn_markers(self) -> re.Pattern[str]:
        """Returns a pattern for the added tokens that frame a turn or stop generation."""
        prompt, turns = partial(self._probe, add_generation_prompt=True), [_REPLY, _QUESTION]
        # A system message keeps out the template's own, in which a tag is not a marker.
        frame = prompt([_RULE, _QUESTION, *turns]) or prompt([_QUESTION, *turns])
        frame += prompt([_RULE, _QUESTION])
        markers = [
            token.content
            for token in self._tokenizer.added_tokens_decoder.values()
            if (token.special or token.content[0] in "<[") and token.content in frame
            if not any(token.content in marker for marker in self.thinking or ())
            if token.content.strip()
        ]
        return re.compile(_any_of([*markers, *self._stop_texts]))

    @cached_property
    def _quoted_in_replies(self) -> re.Pattern[str]:
        """Adds the placeholders of images and videos, which a model may sample in a reply."""
        return re.compile(f"{self._turn_markers.pattern}|{_any_of(self._placeholders)}")

    @cached_property
    def _shows_two_systems(self) -> bool:
        return self._shows_in_order([_RULE, _RULE, _QUESTION])

    @cached_property
    def _late_system_support(self) -> tuple[list[str], bool]:
        """Returns the roles after which a system message is shown in its place, and whether a
        user's message may follow a tool's result."""
        called: Messages = [_QUESTION, _CALL, _RESULT]
        starts = [_QUESTION], [_RULE, _QUESTION]
        ends: list[Messages] = [[], [_QUESTION], [_REPLY, _QUESTION]]
        chats: dict[str, list[Messages]] = {
            "user": [[*start, _RULE, *end] for start in starts for end in ends],
            "assistant": [[*start, _REPLY, _RULE, _QUESTION] for start in starts],
            "tool": [[*called, _RULE], [*called, _RULE, _REPLY, _QUESTION]],
        }
        roles = [role for role, each in chats.items() if all(map(self._shows_in_order, each))]
        return roles, self._shows_in_order([*called, _QUESTION])

    def _shows_in_order(self, messages: Messages) -> bool:
        numbered = [
            {**each, "content": each["content"] and f"probe{index}"}
            for index, each in enumerate(messages)
        ]
        shown = re.findall(r"probe\d", self._probe(numbered, add_generation_prompt=True))
        return shown == [each["content"] for each in numbered if each["content"]]

    @cached_property
    def _needs_parts(self) -> bool:
        """Returns whether the template reads only lists of parts, as some for images do."""

        def shows_text(as_parts: bool) -> bool:
            try:
                text = self._apply([_QUESTION, _REPLY], None, as_parts)
            except ArenoError:
                return False
            return _QUESTION["content"] in text and _REPLY["content"] in text

        return not shows_text(False) and shows_text(True)

    @cached_property
    def _needs_arguments_as_text(self) -> bool:
        """Returns whether the template can show a call's arguments only if they are JSON text."""

        def shows(call: Mapping[str, Any]) -> bool:
            inputs: Any = {"conversation": [_QUESTION, call], "tools": _TOOLS, "tokenize": False}
            with suppress(Exception):  # a template may raise anything
                return "probe value" in self._tokenizer.apply_chat_template(**inputs)
            return False

        return not shows(_CALL) and shows(_with_arguments_as_text(_CALL))

    def _between(self, text: str, reply: Mapping[str, Any], following: Mapping[str, Any]) -> str:
        rendered = self._probe([_QUESTION, reply, following], _TOOLS if reply is _CALL else None)
        return rendered.partition(text)[2].partition(following["content"])[0]

    def _probe(
        self, messages: Messages, tools: Sequence[Any] | None = None, /, **options: Any
    ) -> str:
        try:
            return self._apply(messages, tools, self._needs_parts, **options)
        except ArenoError:
            return ""

    def _apply(
        self, messages: Messages, tools: Sequence[Any] | None, as_parts: bool, /, **options: Any
    ) -> str:
        shown = [{**each, "content": _content(each["content"], as_parts)} for each in messages]
        if any(each.get("tool_calls") for each in shown) and self._needs_arguments_as_text:
            shown = [*map(_with_arguments_as_text, shown)]
        try:
            text = self._tokenizer.apply_chat_template(
                shown, tokenize=False, tools=list(tools) if tools else None, **options
            )
        except Exception as error:
            raise ArenoError(f"The chat template refused these messages: {error}") from error
        return str(text)


def _content(content: Any, as_parts: bool) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if as_parts else content
    return [
        {"type": kind, kind: source_of(part)} if (kind := kind_of(part)) else part
        for part in content
    ]


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    def as_text(function: Mapping[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [
        {**call, "function": as_text(call["function"])} for call in message.get("tool_calls") or ()
    ]
    return message | {"tool_calls": calls} if calls else message


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)"
