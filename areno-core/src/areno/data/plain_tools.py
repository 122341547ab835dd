"""This module writes a row's tools and calls as text, for chat templates with no tool markup."""

import json
from typing import Any

from areno.chat.chat import as_chat
from areno.data.layouts import tools_of
from areno.data.rows import Row

_CHAT_KEYS = ("prompt", "messages", "response", "chosen", "rejected")


def uses_tools(row: Row) -> bool:
    chats = (chat for key in _CHAT_KEYS if isinstance(chat := row.get(key), list))
    return bool(tools_of(row)) or any("tool_calls" in turn for chat in chats for turn in chat)


def tools_as_text(row: Row, default_system: str | None) -> Row:
    plain, tools = row | {"tools": None}, tools_of(row)
    for key in _CHAT_KEYS:
        chat = row.get(key)
        if key == "prompt" and isinstance(chat, str):
            chat = as_chat(chat)
        if not (isinstance(chat, list) and chat):
            continue
        chat = [_calls_as_text(turn) for turn in chat]
        if tools and chat[0]["role"] != "assistant":
            own = chat.pop(0)["content"] if chat[0]["role"] == "system" else default_system
            offer = f"You can call: {_dumps([tool['function'] for tool in tools])}"
            chat.insert(0, {"role": "system", "content": f"{own}\n\n{offer}" if own else offer})
        plain[key] = chat
    return plain


def _calls_as_text(turn: Row) -> Row:
    turn = dict(turn)
    if calls := [_dumps(call["function"]) for call in turn.pop("tool_calls", ())]:
        turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
    return turn


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
