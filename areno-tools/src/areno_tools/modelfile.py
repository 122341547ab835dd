"""This module writes an Ollama Modelfile, whose template renders a chat as the model's own does.

Ollama's templates are Go's. So the model's Jinja template is tried on chats of marked texts, and
what it puts between the marks becomes the text of the Go template.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from areno.internal import Source
from areno.plugin import ArenoError, Chat
from areno_tools.gguf_vocabulary import adds_bos

_MARKS = "SYSTEM", "FIRST", "REPLY", "LAST", "NAME", "RESULT", "OTHER"
SYSTEM, FIRST, REPLY, LAST, NAME, RESULT, OTHER = (f"Mark{mark}kram" for mark in _MARKS)
_ARGUMENTS = {"mark": 1}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "d",
            "parameters": {"type": "object", "properties": {}},
        },
    }
    for name in ("one", "two")
]
_SHOWN_TOOL = (
    '{"type": "function", "function": {"name": {{ json $tool.Function.Name }}, "description": '
    '{{ json $tool.Function.Description }}, "parameters": {{ json $tool.Function.Parameters }}}}'
)
_CALL = {"id": "123456789", "type": "function", "function": {"name": NAME, "arguments": _ARGUMENTS}}


def modelfile(source: Source, file_name: str, say: Callable[[str], None]) -> str:
    stops = (source.tokenizer.decode([token]) for token in sorted(source.eos_ids))
    lines = [f'FROM "./{file_name}"', *(f'PARAMETER stop "{stop}"' for stop in stops)]
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's default would change what was trained
    if source.tokenizer.chat_template:
        bos = source.tokenizer.bos_token if adds_bos(source) else ""
        template = _GoTemplate(Chat(source.tokenizer, source.eos_ids), bos, say)
        lines.append(f'TEMPLATE """{template.text()}"""')
    return "\n".join([*lines, ""])


def _turn(role: str, content: str, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def _literal(text: str) -> str:
    is_safe = not ("{{" in text or '"""' in text or text.endswith("{"))
    return text if is_safe else f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"


def _block(action: str, body: str, otherwise: str = "") -> str:
    return (
        "{{ " + action + " }}" + body + ("{{ else }}" + otherwise) * bool(otherwise) + "{{ end }}"
    )


def _between(text: str, before: str, after: str | None) -> str:
    start = text.index(before) + len(before)
    return text[start : text.index(after, start) if after else None]


class _GoTemplate:
    def __init__(self, chat: Chat, bos: str, say: Callable[[str], None]) -> None:
        self._chat, self._bos, self._say = chat, bos, say

    def text(self) -> str:
        chat = self._render([_turn("assistant", REPLY), _turn("user", LAST)])
        # This maps one message's role and the next one's to the text between them.
        seams = {
            "user assistant": _between(chat, FIRST, REPLY),
            "assistant user": _between(chat, REPLY, LAST),
            "user end": _between(chat, LAST, None),
        }
        head, calls = self._heads(()), ""
        try:
            with_tools, calls = self._heads(_TOOLS), self._calls(seams)
            head = _block("if .Tools", with_tools, head)
        except ValueError:
            self._say("The chat template shows no tools as JSON, so Ollama will refuse tools.")

        def seam(role: str) -> str:
            return "".join(
                _block(f'if eq (printf "%s %s" $before {role}) "{pair}"', _literal(text))
                for pair, text in seams.items()
                if pair.endswith(" end") == (role == '"end"')
            )

        return (
            head
            + '{{ $before := "" }}{{ range .Messages }}{{ if ne .Role "system" }}'
            + seam(".Role")
            + "{{ .Content }}"
            + calls
            + "{{ $before = .Role }}{{ end }}{{ end }}"
            + seam('"end"')
        )

    def _render(
        self, after_first: Sequence[Any], tools: Sequence[Any] = (), system: bool = False
    ) -> str:
        messages = [*[_turn("system", SYSTEM)] * system, _turn("user", FIRST), *after_first]
        return self._chat.render(messages, [*tools] or None).removeprefix(self._bos)

    def _heads(self, tools: Sequence[Any]) -> str:
        """Returns what comes before the user's first words, with a system prompt and without."""
        bare = own = self._head(tools, system=False)
        with suppress(ArenoError):  # the template takes no system prompt
            own = self._head(tools, system=True)
        return _block("if .System", own, bare)

    def _head(self, tools: Sequence[Any], system: bool) -> str:
        text = self._render([], tools, system).partition(FIRST)[0]
        fields = {SYSTEM: "{{ .System }}"}
        if tools:
            indent = next((n for n in (None, 4, 2) if json.dumps(tools[0], indent=n) in text), None)
            one, two = (json.dumps(tool, indent=indent) for tool in tools)
            separator = _between(text, one, two)
            each = _block("if $i", _literal(separator)) + _SHOWN_TOOL
            fields[one + separator + two] = _block("range $i, $tool := .Tools", each)
        return _filled(text, fields)

    def _calls(self, seams: dict[str, str]) -> str:
        """Returns the template of a reply's calls, and adds the seams around their results."""
        called, result = _turn("assistant", "", tool_calls=[_CALL]), _turn("tool", RESULT)
        chat = self._render(
            [called, result, _turn("assistant", REPLY), _turn("user", LAST)], _TOOLS
        )
        turn = _between(chat, FIRST, RESULT).removeprefix(seams["user assistant"])
        if not (end := self._chat.chat_template.stop_marker.search(turn)):
            raise ValueError("a call does not end its turn")
        call, arguments = turn[: end.start()], json.dumps(_ARGUMENTS)
        _between(call, NAME, arguments)  # raises unless the call shows both
        two = self._render([called, result, _turn("tool", OTHER)], _TOOLS)
        seams["assistant tool"], seams["tool assistant"] = (
            turn[end.start() :],
            _between(chat, RESULT, REPLY),
        )
        seams["tool tool"], seams["tool end"] = (
            _between(two, RESULT, OTHER),
            _between(two, OTHER, None),
        )
        each = _filled(call, {NAME: "{{ .Function.Name }}", arguments: "{{ .Function.Arguments }}"})
        # Ollama takes the text that this loop starts with for the marker of a call.
        apart = _block("if gt (len (slice $calls $i)) 1", "\n")
        loop = _block("range $i, $_ := .ToolCalls", each + apart)
        return "{{ $calls := .ToolCalls }}" + _block("if .ToolCalls", loop)


def _filled(text: str, fields: dict[str, str]) -> str:
    parts = re.split(f"({'|'.join(map(re.escape, fields))})", text)
    return "".join(fields.get(part) or _literal(part) for part in parts)
