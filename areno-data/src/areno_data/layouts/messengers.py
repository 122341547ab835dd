"""Exports of people's chats from Telegram, Discord and WhatsApp. Each day becomes one chat."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import dropwhile, groupby
from typing import Any, NamedTuple

from areno.plugin import DataFile, Layout, Row, Rows
from areno_data.layouts.speakers import as_chat, cast

# Android writes `31/12/24, 21:05 - Ann: Hi`, and iOS `[31/12/24, 21:05:10] Ann: Hi`.
_WHATSAPP_STAMP = re.compile(
    r"^\u200e?\[?(\d{1,4}[./-]\d\d?[./-]\d{1,4}),? \d\d?[:.]\d\d[^\]\n-]{0,12}(?:\]|-) ", re.M
)
# iOS marks what the app wrote itself with a left-to-right mark.
_WHATSAPP_NOTICE = re.compile(
    r"\u200e.*|<[^<>\n]+ [^<>\n]+>|null|This message was deleted\.?|You deleted this message\.?",
    re.DOTALL,
)
_WHATSAPP_MARKS = re.compile(r"\s*\u200e?<This message was edited>$|\A\S+ \(file attached\)\s*")


class Message(NamedTuple):
    day: str
    speaker: str
    text: str


class Messenger(Layout):
    def matches(self, first: Row, rows: Rows, file: DataFile) -> bool:
        return any(_message(each) for chat in _chats(first) for each in chat[:50])

    def read(self, rows: Rows, file: DataFile) -> Iterator[Row]:
        chats = [[*filter(None, map(_message, chat))] for row in rows for chat in _chats(row)]
        roles = cast(Counter(message.speaker for chat in chats for message in chat), file)
        kept = 0
        for _, day in (each for chat in chats for each in groupby(chat, lambda m: m.day)):
            turns = [(roles[message.speaker], message.text) for message in day if message.text]
            turns = [*dropwhile(lambda turn: turn[0] == "assistant", turns)]
            while turns and turns[-1][0] != "assistant":
                turns.pop()
            kept += len(turns)
            yield from [as_chat({"role": by, "content": t} for by, t in turns)] if turns else []
        file.say(
            f"Reading each day of {file.path} as a chat, with {kept} of its "
            f"{sum(map(len, chats))} messages. The rest have no text of their own, or no "
            "question or answer."
        )


def whatsapp_export(text: str) -> Row | None:
    """Returns WhatsApp's text as a row in Telegram's form, or None for any other text."""
    if not _WHATSAPP_STAMP.match(text):
        return None
    _, *parts = _WHATSAPP_STAMP.split(text)
    messages = []
    for day, entry in zip(parts[::2], parts[1::2], strict=True):
        speaker, is_message, said = entry.strip().partition(": ")
        if is_message:
            said = "" if _WHATSAPP_NOTICE.fullmatch(said) else _WHATSAPP_MARKS.sub("", said)
            messages.append({"type": "message", "date": day, "from": speaker, "text": said})
    return {"messages": messages} if 2 * len(messages) > len(parts) / 2 else None


def _chats(row: Row) -> list[list[Any]]:
    match row:
        case {"messages": list(messages)}:
            return [messages]
        case {"chats": {"list": list(chats)}}:  # Telegram's export of a whole account
            return [chat.get("messages", []) for chat in chats]
    return []


def _message(written: Any) -> Message | None:
    match written:
        case {"type": "message", "date": str(date), "from": speaker, "text": text}:
            parts = [text] if isinstance(text, str) else text  # a list, if any of it is formatted
            text = "".join(part if isinstance(part, str) else part["text"] for part in parts)
            is_own = "forwarded_from" not in written
            return Message(date.partition("T")[0], str(speaker), text.strip() if is_own else "")
        case {"timestamp": str(date), "author": {"name": speaker}, "content": str(text)}:
            is_spoken = written.get("type") in ("Default", "Reply")  # DiscordChatExporter's words
            return Message(date.partition("T")[0], speaker, text.strip()) if is_spoken else None
    return None
