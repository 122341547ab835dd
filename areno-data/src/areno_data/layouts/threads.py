"""Files with a row for each message, and trees of messages such as OpenAssistant's."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from areno.internal import is_lone_message
from areno.plugin import ArenoError, DataFile, Layout, Row, Rows
from areno_data.layouts.speakers import as_chat, cast

_TEXT_KEYS = ("text", "content", "value", "message", "utterance")
_SPEAKER_KEYS = ("role", "from", "speaker", "sender", "author")
_CHAT_KEYS = tuple(
    f"{word}{end}"
    for end in ("_id", "id", " id", "")
    for word in ("conversation", "conv", "dialogue", "dialog", "chat", "thread", "session")
)
_ORDER_KEYS = ("turn", "turn_id", "turn_index", "utterance_idx")


class SingleMessages(Layout):
    """Joins messages into chats, by their parents or by the id of their chat."""

    def matches(self, first: Row, rows: Rows, file: DataFile) -> bool:
        return is_lone_message(_lowered(first))

    def read(self, rows: Rows, file: DataFile) -> Iterable[Row]:
        messages = [*map(_lowered, rows)]
        if isinstance(messages[0].get("prompt"), dict):
            messages = [*_flattened([tree["prompt"] for tree in messages])]
        roles = cast(Counter(map(_speaker, messages)), file)
        if {"message_id", "parent_id"} <= {key for message in messages for key in message}:
            return _branches(messages, roles, file)
        return _threads(messages, roles, file)


def _threads(messages: list[Row], roles: dict[str, str], file: DataFile) -> Iterator[Row]:
    key = next((key for key in _CHAT_KEYS if key in messages[0]), None)
    order = next((key for key in _ORDER_KEYS if key in messages[0]), "")
    threads: dict[str, list[Row]] = defaultdict(list)
    name = ""
    for index, message in enumerate(messages):
        if key and message.get(key) not in (None, ""):  # a sheet may give it in the first row only
            name = str(message[key])
        elif not key and roles[_speaker(message)] == "system":
            name = str(index)
        threads[name].append(message)
    file.say(f"Reading the {len(messages)} messages of {file.path} as {len(threads)} chats.")
    for thread in threads.values():
        if all(str(message.get(order)).isdecimal() for message in thread):
            thread.sort(key=lambda message: int(message[order]))
        yield as_chat((roles[_speaker(message)], _text(message)) for message in thread)


def _branches(messages: list[Row], roles: dict[str, str], file: DataFile) -> list[Row]:
    """Returns a chat for each path from a root to a leaf. Among ranked replies only the best is
    followed. A reply that several paths share is trained in the first."""
    ids = Counter(str(message.get("message_id")) for message in messages)
    if twice := [name for name, count in ids.items() if count > 1]:
        raise ArenoError(f"{file.path} has the message_id {twice[0]!r:.60} twice. Keep one.")
    children: dict[str, list[Row]] = defaultdict(list)
    for message in filter(_is_kept, messages):
        parent = message.get("parent_id")
        children["" if parent is None else str(parent)].append(message)

    chats, used = [], set[str]()
    path: list[Row] = []
    waiting = [(0, root) for root in reversed(children.pop("", []))]
    while waiting:
        depth, message = waiting.pop()
        path[depth:] = [message]
        if replies := _best(children.pop(str(message["message_id"]), [])):
            waiting += [(depth + 1, reply) for reply in reversed(replies)]
            continue
        turns = [{"role": roles[_speaker(each)], "content": _text(each)} for each in path]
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


def _text(message: Row) -> Any:
    return next(filter(None, map(message.get, _TEXT_KEYS)), "")
