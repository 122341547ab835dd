"""Checks on a dataset's rows, which need no tokenizer."""

from typing import Any

from areno.errors import ArenoError

Row = dict[str, Any]


def check_text_or_chat(row: Row, key: str) -> None:
    if key not in row:
        found = ", ".join(map(repr, row)) or "none"
        raise ArenoError(f"no '{key}' key. Rename one of its keys ({found}).")
    value = row[key]
    if isinstance(value, list):
        valid = all(map(_is_message, value))
    else:
        valid = isinstance(value, str) and not value.isspace()
    if not (value and valid):
        raise ArenoError(f"'{key}' must be non-empty text, or messages with 'role' and 'content'.")


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))
