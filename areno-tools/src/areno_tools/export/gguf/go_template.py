"""Writes a chat template for Ollama, which renders a chat as the model's own does.

Ollama uses Go templates. The model's Jinja template is rendered on chats of placeholder texts, and
the markup around the placeholders becomes the text of the Go template.
"""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise, product
from typing import Any

from areno.plugin import ArenoError, Chat

_MARKS = "SYSTEM", "FIRST", "REPLY", "LAST", "NAME", "RESULT", "OTHER", "THOUGHT"
SYSTEM, FIRST, REPLY, LAST, NAME, RESULT, OTHER, THOUGHT = (f"Mark{mark}kram" for mark in _MARKS)
_ROLES = "user", "assistant", "tool"
_FIND_FIRST_ROLE = (
    '{{ $first := "" }}{{ range .Messages }}{{ if and (not $first) (ne .Role "system") }}'
    "{{ $first = .Role }}{{ end }}{{ end }}"
)
_FIND_LAST_USER = (
    '{{ $asked := 0 }}{{ range $n, $_ := .Messages }}{{ if eq .Role "user" }}{{ $asked = $n }}'
    "{{ end }}{{ end }}"
)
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


def _turn(role: str, content: str, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def _literal(text: str) -> str:
    is_safe = not ("{{" in text or '"""' in text or text.endswith("{"))
    return text if is_safe else f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"


def block(action: str, body: str, otherwise: str = "") -> str:
    return (
        "{{ " + action + " }}" + body + ("{{ else }}" + otherwise) * bool(otherwise) + "{{ end }}"
    )


def reasoning_tags(opener: str, closer: str) -> str:
    """Renders nothing. Ollama takes the texts around the last `.Thinking` for a model's tags."""
    return block("range .Messages", block("if false", opener + "{{ .Thinking }}" + closer))


def _between(text: str, before: str, after: str | None) -> str:
    start = text.index(before) + len(before)
    return text[start : text.index(after, start) if after else None]


class GoTemplate:
    def __init__(self, chat: Chat, bos: str) -> None:
        self._chat, self._bos = chat, bos
        self.differences: list[str] = []  # where Ollama will part from the model's own template
        text = self._render([_turn("assistant", REPLY), _turn("user", LAST)])
        # A seam is the text between two messages. It is kept under their roles.
        self._seams = {
            ("user", "assistant"): _between(text, FIRST, REPLY),
            ("assistant", "user"): _between(text, REPLY, LAST),
            ("user", "end"): _between(text, LAST, None),
        }
        with suppress(ValueError):  # the template has no role for a tool's result
            pairs = ("assistant", "tool"), ("tool", "assistant"), ("tool", "end")
            self._seams |= {pair: self._rendered_seam(*pair) for pair in pairs}

    def text(self) -> str:
        try:
            self._head("user", _TOOLS, system=False)  # raises unless it shows the tools
            calls = self._calls()
            head = block("if .Tools", self._heads(_TOOLS), self._heads(()))
        except ValueError:
            self.differences.append(
                "The chat template shows no tools as JSON, so Ollama will refuse tools."
            )
            head, calls = self._heads(()), ""

        def seams(role: str, pairs: Iterable[tuple[str, str]]) -> str:
            found = f'printf "%s %s" $before {role}'
            return "".join(
                block(f'if eq ({found}) "{" ".join(pair)}"', _literal(self._seam(*pair)))
                for pair in pairs
            )

        return (
            _FIND_FIRST_ROLE
            + _FIND_LAST_USER
            + head
            + '{{ $before := "" }}{{ range $n, $_ := .Messages }}{{ if ne .Role "system" }}'
            + seams(".Role", product(_ROLES, _ROLES))
            + self._reasoning()
            + "{{ .Content }}"
            + calls
            + "{{ $before = .Role }}{{ end }}{{ end }}"
            + seams('"end"', [("user", "end"), ("tool", "end")])
        )

    def _render(
        self,
        after_first: Sequence[Any],
        tools: Sequence[Any] = (),
        system: bool = False,
        first_role: str = "user",
    ) -> str:
        messages = [*[_turn("system", SYSTEM)] * system, _turn(first_role, FIRST), *after_first]
        return self._chat.render(messages, [*tools] or None).removeprefix(self._bos)

    def _shown_role(self, role: str) -> str:
        """Returns `role`, or the user's for a tool's result if the template has none for it."""
        return "user" if role == "tool" and ("tool", "end") not in self._seams else role

    def _seam(self, before: str, after: str) -> str:
        """Returns a seam. Where the template refuses that order, an empty turn goes between."""
        before, after = self._shown_role(before), self._shown_role(after)
        if (before, after) in self._seams:
            return self._seams[before, after]
        with suppress(ValueError):
            return self._rendered_seam(before, after)
        between = "user" if before == "assistant" else "assistant"
        return self._seam(before, between) + self._seam(between, after)

    def _rendered_seam(self, before: str, after: str) -> str:
        first, turns = {
            "user": (FIRST, []),
            "assistant": (RESULT, [_turn("assistant", RESULT)]),
            "tool": (RESULT, [_turn("assistant", REPLY), _turn("tool", RESULT)]),
        }[before]
        if after == "end":
            return _between(self._render(turns), first, None)
        return _between(self._render([*turns, _turn(after, OTHER), *_ending(after)]), first, OTHER)

    def _heads(self, tools: Sequence[Any]) -> str:
        """Returns what comes before the first message's text, with a system prompt and without."""
        bare = own = self._by_first_role(tools, system=False)
        with suppress(ArenoError):  # the template takes no system prompt
            own = self._by_first_role(tools, system=True)
        return block("if .System", own, bare)

    def _by_first_role(self, tools: Sequence[Any], system: bool) -> str:
        """Ollama drops the oldest messages of a long chat, so any role may come first."""
        user, fields = self._head("user", tools, system)
        heads = dict.fromkeys(_ROLES, user)
        if not self._render(_ending("tool"), tools, system).startswith(user + FIRST):
            self.differences.append(
                "The chat template moves the system prompt or the tools as a chat grows. Ollama "
                "will keep them before the first message."
            )
        for usually_after, role in pairwise(_ROLES):
            if self._shown_role(role) != role:
                continue
            # An empty user turn comes first, unless the template can itself start with this role,
            # and still shows the turn's header, the system prompt and the tools.
            heads[role] = user + self._seam("user", role)
            stop = self._chat.chat_template.stop_marker
            opening = stop.split(self._seam(usually_after, role))[-1].lstrip()
            with suppress(ValueError):
                own, _ = self._head(role, tools, system)
                if own != user and own.endswith(opening) and (SYSTEM in own) == (SYSTEM in user):
                    heads[role] = own
        shared = os.path.commonprefix([*heads.values()])  # noqa: RUF071
        return _filled(shared, fields) + "".join(
            block(f'if eq $first "{role}"', _filled(head.removeprefix(shared), fields))
            for role, head in heads.items()
        )

    def _head(self, role: str, tools: Sequence[Any], system: bool) -> tuple[str, dict[str, str]]:
        """Returns the text before a first message of `role`, and the Go for each mark in it."""
        text = _between(self._render(_ending(role), tools, system, role), "", FIRST)
        fields = {SYSTEM: "{{ .System }}"}
        if tools:
            indent = next((n for n in (None, 4, 2) if json.dumps(tools[0], indent=n) in text), None)
            one, two = (json.dumps(tool, indent=indent) for tool in tools)
            separator = _between(text, one, two)
            each = block("if $i", _literal(separator)) + _SHOWN_TOOL
            fields[one + separator + two] = block("range $i, $tool := .Tools", each)
        return text, fields

    def _reasoning(self) -> str:
        """Returns the template of an earlier reply's reasoning. Most models are shown only that
        of the replies since the user last spoke."""
        if not self._chat.chat_template.thinking:
            return ""
        reply = _turn("assistant", REPLY, reasoning_content=THOUGHT)
        chats = {
            "if .Thinking": [reply, _turn("user", LAST)],
            "if and .Thinking (gt $n $asked)": [
                reply | {"tool_calls": [_CALL]},
                _turn("tool", RESULT),
            ],
        }
        for condition, chat in chats.items():
            with suppress(ValueError):  # the template takes no calls
                start = _between(self._render(chat), FIRST, REPLY)
                shown = start.removeprefix(self._seams["user", "assistant"])
                if THOUGHT in shown and shown != start:
                    return block(condition, _filled(shown, {THOUGHT: "{{ .Thinking }}"}))
        return ""

    def _calls(self) -> str:
        """Returns the template of a reply's calls, and adds the seams around their results."""
        seams = self._seams
        called, result = _turn("assistant", "", tool_calls=[_CALL]), _turn("tool", RESULT)
        chat = self._render(
            [called, result, _turn("assistant", REPLY), _turn("user", LAST)], _TOOLS
        )
        turn = _between(chat, FIRST, RESULT).removeprefix(seams["user", "assistant"])
        if not (end := self._chat.chat_template.stop_marker.search(turn)):
            raise ValueError("a call does not end its turn")
        call, arguments = turn[: end.start()], json.dumps(_ARGUMENTS)
        _between(call, NAME, arguments)  # raises unless the call shows both
        two = self._render([called, result, _turn("tool", OTHER)], _TOOLS)
        seams["assistant", "tool"], seams["tool", "assistant"] = (
            turn[end.start() :],
            _between(chat, RESULT, REPLY),
        )
        seams["tool", "tool"], seams["tool", "end"] = (
            _between(two, RESULT, OTHER),
            _between(two, OTHER, None),
        )
        each = _filled(call, {NAME: "{{ .Function.Name }}", arguments: "{{ .Function.Arguments }}"})
        after_text, between = self._separators(call)
        # Ollama takes the text that this loop starts with for the marker of a call.
        apart = block("if gt (len (slice $calls $i)) 1", _literal(between))
        loop = block("range $i, $_ := .ToolCalls", each + apart)
        lead = block("if and .Content $calls", _literal(after_text))
        return "{{ $calls := .ToolCalls }}" + lead + block("if .ToolCalls", loop)

    def _separators(self, call: str) -> tuple[str, str]:
        """Returns what parts a reply's text from its first call, and one call from the next."""
        with suppress(ValueError):  # the template takes one call alone, or puts several in a list
            reply = _turn("assistant", REPLY, tool_calls=[_CALL, _CALL])
            results = [_turn("tool", RESULT)] * 2
            text = self._render([reply, *results, *_ending("tool")], _TOOLS)
            return _between(text, REPLY, call), _between(text, call, call)
        return "", "\n"


def _ending(role: str) -> list[dict[str, Any]]:
    """Returns the messages that take a chat on from one of `role`, until the user has spoken."""
    turns = [_turn("assistant", REPLY), _turn("user", LAST)]
    return {"tool": turns, "assistant": turns[1:], "user": []}[role]


def _filled(text: str, fields: dict[str, str]) -> str:
    parts = re.split(f"({'|'.join(map(re.escape, fields))})", text)
    return "".join(fields.get(part) or _literal(part) for part in parts)
