"""Folding of system messages in mid-chat into user turns, for templates that cannot show them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]


def fold_late_systems(
    messages: Sequence[Message], kept_after: Collection[str], user_may_follow_result: bool
) -> list[Message]:
    """Joins each late system message to the user turn beside it, or makes it a user turn.

    One that follows a role in `kept_after` stays as it is. None comes between a call and its
    results, and the last result takes it if no user turn may follow.
    """
    folded: list[Message] = []
    late: list[Message] = []
    for message in (*messages, {"role": None}):
        role, previous = message["role"], folded[-1]["role"] if folded else "system"
        if role == "system" and previous not in ("system", *kept_after):
            late += [{**message, "role": "user"}] if message["content"] else []
        elif not late or role == "tool":
            folded.append(message)
        else:
            if previous == "user" or (previous == "tool" and not user_may_follow_result):
                late.insert(0, folded.pop())
            folded += [joined([*late, message])] if role == "user" else [joined(late), message]
            late = []
    return folded[:-1]


def joined(messages: Sequence[Message]) -> Message:
    """Returns the first message, with the contents of all as its paragraphs."""
    contents = [message["content"] for message in messages]
    if all(isinstance(content, str) for content in contents):
        return {**messages[0], "content": "\n\n".join(contents)}
    gap = {"type": "text", "text": "\n\n"}
    lists = ([gap | {"text": each}] if isinstance(each, str) else each for each in contents)
    return {**messages[0], "content": [part for parts in lists for part in (gap, *parts)][1:]}
