"""This module recognises common dataset layouts, and adds our keys to a row: `prompt`, `response`,
`answer`, `messages`, `chosen`, `rejected`, `tools` and `text`. Other keys stay as they are."""

import json
from collections.abc import Mapping
from typing import Any

from areno.base.errors import ArenoError, did_you_mean
from areno.data.rows import Row

# This table maps each of our keys to the columns that can stand for it, best first.
_SYNONYMS = {
    "prompt": ("prompt", "question", "problem", "query", "instruction"),
    "response": ("response", "completion", "output"),
    "answer": ("answer", "ground_truth", "solution"),
    "messages": ("messages", "conversations", "conversation"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "text": ("text",),
}
NAMEABLE_KEYS = tuple(_SYNONYMS)  # each has a flag, such as --prompt-key
KNOWN_COLUMNS = frozenset(name for names in _SYNONYMS.values() for name in names)
_OVERRULES = {"response": ["messages"], "messages": ["prompt"], "text": ["messages", "prompt"]}
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function": "tool"}


class ColumnMapper:
    """A mapper adds our keys to rows. `keys` holds the columns that the user named for them."""

    def __init__(self, keys: Mapping[str, str] | None = None) -> None:
        self.keys = keys or {}
        overruled = {other for key in self.keys for other in _OVERRULES.get(key, ())}
        self._overruled = overruled - {*self.keys}
        self._copies: dict[tuple[str, ...], dict[str, str]] = {}

    def __call__(self, written: Row) -> Row:
        columns = tuple(key for key, value in written.items() if value is not None)
        if (copies := self._copies.get(columns)) is None:
            copies = self._copies[columns] = self._plan(columns)
        row = written | {key: written[column] for key, column in copies.items()}

        # A column that the user named beats a usual one that would be read in its place.
        for key in self._overruled:
            row.pop(key, None)
        if "answer" in self.keys and "solutions" in row:
            row["solutions"] = row["answer"]

        prompt, extra = row.get("prompt"), row.get("input")
        if isinstance(prompt, str):
            if extra and prompt is row.get("instruction"):  # Alpaca
                row["prompt"] = f"{prompt}\n\n{extra}"
            if row.get("history"):
                row["prompt"] = [*_history(row["history"]), _turn("user", row["prompt"])]
        for key in ("prompt", "response", "chosen", "rejected"):
            if isinstance(row.get(key), list | dict):
                row[key] = _messages(row[key])
        if row.get("messages") is not None:
            _add_chat_keys(row)
        if row.get("system"):
            _add_system(row)
        if "tools" in row:
            row["tools"] = _tools(row["tools"])
        return row

    def _plan(self, columns: tuple[str, ...]) -> dict[str, str]:
        """Returns the keys to add, each with the column that it is a copy of."""
        plain = {str(column).strip().lower(): column for column in reversed(columns)}
        plain |= {column: column for column in columns}
        copies = {key: column for key, column in plain.items() if key != column}
        named = {column.strip().lower() for column in self.keys.values()}
        for key, names in _SYNONYMS.items():
            if wanted := self.keys.get(key):
                if not (column := plain.get(wanted, plain.get(wanted.strip().lower()))):
                    hint = did_you_mean(wanted, map(str, columns))
                    raise ArenoError(f"no value under '{wanted}' (--{key}-key).{hint}")
                copies[key] = column
            elif found := [name for name in names if name in plain and name not in named]:
                copies[key] = plain[found[0]]
        return {key: column for key, column in copies.items() if key != column}


def _add_chat_keys(row: Row) -> None:
    """Derives a missing `prompt` from the chat, and a missing `answer` from its last reply."""
    chat = row["messages"] = _messages(_unpacked(row["messages"], "messages"))
    if not (isinstance(chat, list) and chat and all(isinstance(turn, dict) for turn in chat)):
        return
    replied = chat[-1].get("role") == "assistant"
    if row.get("prompt") is None:
        row["prompt"] = chat[:-1] if replied else chat
    if replied and row.get("answer") is None:
        row["answer"] = chat[-1].get("content")


def _add_system(row: Row) -> None:
    for key in ("prompt", "messages"):
        chat = row.get(key)
        chat = [_turn("user", chat)] if isinstance(chat, str) and chat.strip() else chat
        first = chat[0] if isinstance(chat, list) and chat else None
        if isinstance(first, dict) and first.get("role") != "system":
            row[key] = [_turn("system", row["system"]), *chat]  # type: ignore[misc]


def _turn(role: str, content: Any) -> Row:
    return {"role": role, "content": content}


def _history(pairs: Any) -> list[Row]:
    pairs = _unpacked(pairs, "history")
    if not (isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs)):
        return []  # a column of the user's own, which happens to have this name
    return [t for user, reply in pairs for t in (_turn("user", user), _turn("assistant", reply))]


def _messages(value: Any) -> Any:
    if isinstance(value, dict):
        return [_message(value)] if "from" in value or "role" in value else value
    if not isinstance(value, list):
        return value
    return [_message(turn) if isinstance(turn, dict) else turn for turn in value]


def _message(written: Row) -> Row:
    # Arrow gives every message every key, and templates test whether a key is there.
    message = {key: value for key, value in written.items() if value is not None}
    if "from" in message and "role" not in message:
        message |= _turn(message.pop("from"), message.pop("value", None))
    role = message.get("role")
    if isinstance(role, str):
        role = message["role"] = _ROLES.get(role.lower(), role.lower())
    if role == "function_call":
        calls = _unpacked(message.get("content"), "function_call")
        message |= _turn("assistant", "")
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_call(call) for call in _unpacked(calls, "tool_calls")]
        message.setdefault("content", "")
    return message


def _call(call: Any) -> Row:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ArenoError("a tool call needs a 'name' and 'arguments'.")
    arguments = _unpacked(function.get("arguments") or {}, "arguments")
    outer = call if "function" in call else {}
    return {"type": "function"} | outer | {"function": function | {"arguments": arguments}}


def _tools(tools: Any) -> Any:
    if isinstance(tools, str) and tools.lstrip().startswith("["):
        tools = _unpacked(tools, "tools")
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        return tools
    return [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
    ]


def _unpacked(value: Any, key: str) -> Any:
    """Parses `value` if it is a string. Tables and many datasets hold structures as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ArenoError(f"'{key}' is not valid JSON: {error}") from error


def tools_of(row: Row) -> list[Any] | None:
    """Returns the row's tool schemas, or None if its `tools` column holds anything else."""
    tools = row.get("tools")
    is_schemas = isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
    return tools if is_schemas and tools else None
