"""Files with a row for each message, and trees of messages such as OpenAssistant's."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import product
from typing import Any

from areno.internal import is_lone_message
from areno.plugin import ArenoError, DataFile, Layout, Row, Rows
from areno_data.layouts.speakers import as_chat, cast

_TEXT_KEYS = ("text", "content", "value", "message", "utterance")
_SPEAKER_KEYS = ("role", "from", "speaker", "sender", "author")
_CHAT_KEY = re.compile(r"(conv(ersation)?|dialog(ue)?|chat|thread|session|ticket|case)[_ ]?(id)?")
_ORDER_KEYS = ("turn", "turn_id", "turn_index", "utterance_idx", "timestamp", "created_at", "time")
# These belong to a message, and go on to the chat template or the loss.
_MESSAGE_KEYS = {
    *("tool_calls", "function_call", "tool_call_id", "reasoning_content", "reasoning", "thinking"),
    *("weight", "loss_weight", "loss", "loss_scale", "train", "training"),
}
_TREE_KEYS = {"message_id", "parent_id", "replies", "rank", "deleted", "review_result"}


class SingleMessages(Layout):
    """Joins messages into chats, by their parents or by the id of their chat."""

    def matches(self, first: Row, rows: Rows, file: DataFile) -> bool:
        return is_lone_message(_lowered(first))

    def read(self, rows: Rows, file: DataFile) -> Iterable[Row]:
        messages = [*map(_lowered, rows)]
        if isinstance(messages[0].get("prompt"), dict):
            messages = [*_flattened([tree["prompt"] for tree in messages])]
        roles = cast(Counter(map(_speaker, messages)), file)
        keys = {key for message in messages for key in message}
        is_tree, chat_key = {"message_id", "parent_id"} <= keys, _chat_key(messages)
        used = {*_TEXT_KEYS, *_SPEAKER_KEYS, *_MESSAGE_KEYS, chat_key}
        if unused := sorted(keys - used - (_TREE_KEYS if is_tree else {*_ORDER_KEYS})):
            file.say(f"Not used: the columns {', '.join(map(repr, unused[:12]))} of {file.path}.")
        if is_tree:
            return _branches(messages, roles, file)
        if not (chat_key or keys & {"role", "from"}):
            raise ArenoError(
                f"{file.path} has a speaker in each row, and nothing says which rows form a chat. "
                "Add a column 'conversation_id'. To train on each text alone, give --text-key."
            )
        return _threads(messages, roles, chat_key, file)


def _chat_key(messages: list[Row]) -> str:
    """Returns the column that names a message's chat: a usual one, or an id that speakers share."""
    if usual := next(filter(_CHAT_KEY.fullmatch, messages[0]), None):
        return usual
    for key in (key for key in messages[0] if re.search(r"(\b|_)id$", key)):
        pairs = {(str(message.get(key)), _speaker(message)) for message in messages}
        if len({name for name, _ in pairs}) < len(pairs):
            return key
    return ""


def _threads(messages: list[Row], roles: dict[str, str], key: str, file: DataFile) -> Iterator[Row]:
    threads: dict[str, list[Row]] = defaultdict(list)
    name = ""
    for index, message in enumerate(messages):
        if key and message.get(key) not in (None, ""):  # a sheet may give it in the first row only
            name = _id(message[key])
        elif not key and roles[_speaker(message)] == "system":
            name = str(index)
        threads[name].append(message)
    file.say(f"Reading the {len(messages)} messages of {file.path} as {len(threads)} chats.")
    for thread in threads.values():
        yield as_chat(_turn(message, roles) for message in _in_order(thread))


def _in_order(thread: list[Row]) -> list[Row]:
    """Sorts by the first column of turns or times that every message has."""
    for key, parse in product(_ORDER_KEYS, (float, _seconds)):
        with suppress(KeyError, ValueError, TypeError):
            return sorted(thread, key=lambda message: parse(str(message[key])))
    return thread


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


def _branches(messages: list[Row], roles: dict[str, str], file: DataFile) -> list[Row]:
    """Returns a chat for each path from a root to a leaf. Among ranked replies only the best is
    followed. A reply that several paths share is trained in the first."""
    ids = Counter(_id(message.get("message_id")) for message in messages)
    if twice := [name for name, count in ids.items() if count > 1]:
        raise ArenoError(f"{file.path} has the message_id {twice[0]!r:.60} twice. Keep one.")
    children: dict[str, list[Row]] = defaultdict(list)
    for message in filter(_is_kept, messages):
        children[_id(message.get("parent_id"))].append(message)

    chats, used = [], set[str]()
    path: list[Row] = []
    waiting = [(0, root) for root in reversed(children.pop("", []))]
    while waiting:
        depth, message = waiting.pop()
        path[depth:] = [message]
        if replies := _best(children.pop(_id(message["message_id"]), [])):
            waiting += [(depth + 1, reply) for reply in reversed(replies)]
            continue
        turns = [_turn(each, roles) for each in path]
        while turns and turns[-1]["role"] != "assistant":
            turns.pop()
        names = [str(each["message_id"]) for each in path[: len(turns)]]
        if turns and names[-1] not in used:
            for turn, name in zip(turns, names, strict=True):
                turn |= {"weight": 0} if name in used and turn["role"] == "assistant" else {}
            chats.append({"messages": turns})
            used.update(names)
    left = len(messages) - len(used)
    file.say(
        f"Reading the trees of {file.path} as {len(chats)} chats."
        + (f" {left} messages are deleted, outranked, unanswered or orphaned." if left else "")
    )
    return chats


def _flattened(roots: list[Row]) -> Iterator[Row]:
    waiting: list[tuple[int | None, Row]] = [(None, root) for root in reversed(roots)]
    count = 0
    while waiting:
        parent, message = waiting.pop()
        yield message | {"message_id": (count := count + 1), "parent_id": parent}
        waiting += [(count, reply) for reply in reversed(message.get("replies") or ())]


def _best(siblings: list[Row]) -> list[Row]:
    ranked = [each for each in siblings if each.get("rank") not in (None, "")]
    return [min(ranked, key=lambda each: float(each["rank"]))] if ranked else siblings


def _is_kept(message: Row) -> bool:
    deleted, passed = (str(message.get(key)).lower() for key in ("deleted", "review_result"))
    return deleted != "true" and passed != "false"


def _lowered(row: Row) -> Row:
    return {str(key).strip().lower(): value for key, value in row.items()}


def _speaker(message: Row) -> str:
    names = (message[key] for key in _SPEAKER_KEYS if message.get(key) not in (None, ""))
    return str(next(names, "")).strip()


def _turn(message: Row, roles: dict[str, str]) -> Row:
    own = {k: v for k, v in message.items() if k in _MESSAGE_KEYS and v not in (None, "")}
    text = next(filter(None, map(message.get, _TEXT_KEYS)), "")
    return {"role": roles[_speaker(message)], "content": text, **own}


def _id(value: Any) -> str:
    """pandas saves the integers of a column that has blanks as 1.0."""
    return "" if value is None else str(value).strip().removesuffix(".0")
