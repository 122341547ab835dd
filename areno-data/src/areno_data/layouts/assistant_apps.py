"""Chats as ChatGPT, Claude and Open WebUI export them, and as Gemini's tuning files have them."""

import json
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from areno.plugin import DataFile, Layout, Row, Rows
from areno_data.layouts.speakers import as_chat

# A role and a text. The text is None for what a model could not be shown, such as an image.
Turn = tuple[str, str | None]
# ChatGPT's citations, and Open WebUI's folded reasoning.
_APP_MARKUP = re.compile(
    r'\ue200[^\ue200\ue201]*\ue201|[\ue203-\ue206]|\A\s*<details type="reasoning".*?</details>',
    re.S,
)


class AppExport(Layout):
    """A chat ends before its first part that is not text, since later replies may depend on it."""

    @abstractmethod
    def turns(self, row: Row) -> Iterable[Turn]: ...

    def read(self, rows: Rows, file: DataFile) -> Iterator[Row]:
        counts: Counter[str] = Counter()
        for row in rows:
            turns: list[tuple[str, str]] = []
            for role, text in self.turns(row):
                if text is None:
                    counts["end before their first image, file or tool"] += 1
                    break
                text = _APP_MARKUP.sub("", text).strip()
                turns += [(role, text)] if text else []
            while turns and turns[-1][0] != "assistant":
                turns.pop()
            if turns:
                yield as_chat({"role": role, "content": text} for role, text in turns)
            else:
                counts["have no reply in text, and are left out"] += 1
        for fate, count in counts.items():
            file.say(f"{count} of the {len(rows)} chats of {file.path} {fate}.")


class ChatGPT(AppExport):
    def matches(self, first: Row, rows: Rows, file: DataFile) -> bool:
        return isinstance(first.get("mapping"), dict) and "current_node" in first

    def turns(self, row: Row) -> Iterator[Turn]:
        for node in _branch(row["mapping"], row["current_node"], lambda each: each.get("parent")):
            message = node.get("message") or {}
            content = message.get("content") or {}
            is_hidden = (message.get("metadata") or {}).get("is_visually_hidden_from_conversation")
            if is_hidden or content.get("content_type") in _CHATGPT_ASIDES:
                continue
            role, parts = message["author"]["role"], content.get("parts", [None])
            has_files = (message.get("metadata") or {}).get("attachments")
            is_spoken = role != "tool" and message.get("recipient", "all") == "all"
            is_text = is_spoken and not has_files and all(isinstance(each, str) for each in parts)
            yield role, "\n".join(parts) if is_text else None


_CHATGPT_ASIDES = (
    *(None, "thoughts", "reasoning_recap"),
    *("user_editable_context", "model_editable_context"),
)


class Claude(AppExport):
    def matches(self, first: Row, rows: Rows, file: DataFile) -> bool:
        return isinstance(first.get("chat_messages"), list) and "uuid" in first

    def turns(self, row: Row) -> Iterator[Turn]:
        messages = row["chat_messages"]
        if messages and "parent_message_uuid" in messages[-1]:
            by_id, last = {each["uuid"]: each for each in messages}, messages[-1]["uuid"]
            messages = _branch(by_id, last, lambda each: each.get("parent_message_uuid"))
        for message in messages:
            parts = [p for p in message.get("content") or () if p["type"] not in _CLAUDE_ASIDES]
            attached = [each.get("extracted_content") for each in message.get("attachments") or ()]
            texts = [*attached, *([part.get("text") for part in parts] or [message["text"]])]
            is_text = None not in texts and len(message.get("files") or ()) <= len(attached)
            role = "user" if message["sender"] == "human" else "assistant"
            yield role, "\n\n".join(texts) if is_text else None


_CLAUDE_ASIDES = ("thinking", "token_budget")


class OpenWebUI(AppExport):
    def matches(self, first: Row, rows: Rows, file: DataFile) -> bool:
        match first:
            case {"chat": {"history": {"messages": dict(), "currentId": _}}}:
                return True
        return False

    def turns(self, row: Row) -> Iterator[Turn]:
        history = row["chat"]["history"]
        yield "system", (row["chat"].get("params") or {}).get("system") or ""
        for each in _branch(history["messages"], history["currentId"], lambda m: m.get("parentId")):
            yield each["role"], None if each.get("files") else each["content"]


class Gemini(Layout):
    def matches(self, first: Row, rows: Rows, file: DataFile) -> bool:
        match first:
            case {"contents": [{"parts": list()}, *_]}:
                return True
        return False

    def read(self, rows: Rows, file: DataFile) -> Iterator[Row]:
        for row in map(_snake_case, rows):
            system = row.pop("system_instruction", None)
            system = {"parts": [{"text": system}]} if isinstance(system, str) else system
            turns = [system | {"role": "system"}] if system else []
            messages = [
                {"role": turn.get("role", "user"), "content": [*map(_part, turn["parts"])]}
                for turn in (*turns, *row.pop("contents"))
            ]
            groups = map(_snake_case, row.pop("tools", ()))
            tools = [tool for group in groups for tool in group.get("function_declarations", ())]
            yield row | {"messages": messages} | ({"tools": tools} if tools else {})


def _snake_case(fields: Row) -> Row:
    """Google's JSON may spell each key in either way."""
    return {re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower(): fields[key] for key in fields}


def _part(part: Row) -> Row:
    """Returns one of Gemini's parts as Anthropic writes it. Other kinds are refused by name."""
    match _snake_case(part):
        case {"text": text, "thought": True}:
            return {"type": "thinking", "thinking": text}
        case {"text": text}:
            return {"type": "text", "text": text}
        case {"function_call": call}:
            return {"type": "tool_use", "name": call["name"], "input": call.get("args", {})}
        case {"function_response": result}:
            return {
                "type": "tool_result",
                "content": json.dumps(result["response"], ensure_ascii=False),
            }
    return {"type": next(iter(part), "empty")}


def _branch(nodes: Mapping[str, Row], last: str, parent_of: Callable[[Row], Any]) -> list[Row]:
    """Returns the messages that the app shows: the path to `last`, without the edited ones."""
    path: dict[str, Row] = {}
    while last in nodes and last not in path:
        path[last], last = nodes[last], parent_of(nodes[last])
    return [*reversed(path.values())]
