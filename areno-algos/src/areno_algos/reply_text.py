"""The text that a model would have to generate to give a reply.

A template shows a past reply, which may differ from a new one: its prompt may open the reasoning,
or close it, and the history may drop it. The prompt is right, so the reply is fitted to it.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from areno.plugin import ArenoError, Chat, ToolParser

Messages = Sequence[Mapping[str, Any]]
Markers = tuple[str, str]  # what opens the reasoning, and what closes it

# This invisible character hides a quoted marker of reasoning from a template that would cut there.
_SHIELD = "\U000f0002"
_OTHER_REPLY = {"role": "assistant", "content": "\u2063"}


@dataclass(frozen=True)
class Reply:
    message: Mapping[str, Any]
    # These are the markers and the spacing that the author put around reasoning in the content.
    inline: Markers | None = None


def read_reply(message: Mapping[str, Any], markers: Markers | None, is_open: bool) -> Reply:
    """Moves reasoning from the content to its field. If the prompt `is_open`, so that generation
    starts inside the reasoning, the content needs no opening marker."""
    content = message["content"]
    if not (markers and isinstance(content, str)):
        return Reply(message)
    opener, closer = (re.escape(marker.strip()) for marker in markers)
    opening = re.match(rf"\s*({opener}\s*)", content)
    closing = re.search(rf"{closer}\s*", content)
    if opening and not closing:
        raise ArenoError(f"a reply opens its reasoning, and has no {markers[1]} to close it.")
    if not (closing and (opening or (is_open and "reasoning_content" not in message))):
        return Reply(message)
    inner = content[opening.end() if opening else 0 : closing.start()]
    thoughts = dict.fromkeys([message.get("reasoning_content", "").strip(), inner.strip()])
    fields = {
        "content": content[closing.end() :],
        "reasoning_content": "\n".join(filter(None, thoughts)),
    }
    spacing = opening[1] if opening else markers[0], inner[len(inner.rstrip()) :] + closing[0]
    return Reply({**message, **fields}, spacing)


def reply_text(
    chat: Chat, history: Messages, reply: Reply, tools: Sequence[Any] | None, prompt: str
) -> str:
    """Returns the text of `reply` after `prompt`, up to and including its stop token."""
    template, markers = chat.chat_template, chat.chat_template.thinking
    stem = template.before_reasoning(prompt)
    opened = prompt[len(stem) :]  # the markers of reasoning that the prompt has already written
    message = _shielded(reply.message, markers)
    reasoning = message.get("reasoning_content", "")
    bare = {key: value for key, value in message.items() if key != "reasoning_content"}
    plain = _as_history(chat, history, bare, tools, stem)
    text = _as_history(chat, history, message, tools, stem) if reasoning else plain
    if not markers or (text.startswith(opened) and not (reasoning and text == plain)):
        text = text.removeprefix(opened)
    else:
        text = _with_reasoning(plain, reasoning, markers, reply.inline, opened)

    text = text.replace(_SHIELD, "")
    if stop := template.stop_marker.search(text):
        return text[: stop.end()]
    return text.rstrip() + template.stop_after(is_call="tool_calls" in message)


def _as_history(
    chat: Chat,
    history: Messages,
    message: Mapping[str, Any],
    tools: Sequence[Any] | None,
    stem: str,
) -> str:
    """Returns what the template writes for `message`, after the header that `stem` ends with."""
    text = chat.render([*history, message], tools, add_generation_prompt=False)
    if text.startswith(stem):
        return text[len(stem) :]
    # The template has rewritten earlier turns. The header lies before where two replies differ.
    other = chat.render([*history, _OTHER_REPLY], tools, add_generation_prompt=False)
    shared = os.path.commonprefix([text, other])  # noqa: RUF071
    header = chat.chat_template.reply_header
    if not (header and stem.endswith(header) and header in shared):
        raise ArenoError(
            "this chat template writes a reply differently from how its prompt opens one. Use "
            "`prompt` and `response` rows, with the prompt rendered."
        )
    return text[shared.rindex(header) + len(header) :]


def _with_reasoning(
    plain: str, reasoning: str, markers: Markers, inline: Markers | None, opened: str
) -> str:
    """Puts `reasoning` before the reply `plain`, unless the prompt has closed the reasoning."""
    opener, closer = (re.escape(marker.strip()) for marker in markers)
    empty = re.match(rf"\s*(?:{opener}\s*)?({closer}\s*)", plain)
    body = plain[empty.end() :] if empty else plain
    if markers[1] in opened or not (opened or reasoning):
        return body
    usual = "\n" + markers[1] + ("\n\n" if markers == ToolParser.thinking else "")
    opening, closing = inline or (markers[0].rstrip() + "\n", empty[1] if empty else usual)
    return ("" if opened else opening) + reasoning + closing + body


def _shielded(message: Mapping[str, Any], markers: Markers | None) -> dict[str, Any]:
    shielded = dict(message)
    for key in ("content", "reasoning_content"):
        for marker in markers or () if isinstance(message.get(key), str) else ():
            shielded[key] = shielded[key].replace(marker, marker[0] + _SHIELD + marker[1:])
    return shielded
