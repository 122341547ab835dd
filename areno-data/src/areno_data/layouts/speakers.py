"""Gives the speakers of a conversation the roles of a chat."""

from collections import Counter
from collections.abc import Iterable

from areno.plugin import ArenoError, DataFile, Row

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter", "customer", "client"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "chatbot"), "assistant"),
    **dict.fromkeys(("model", "ai", "agent"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response"), "tool"),
    **dict.fromkeys(("tool_call", "function_call"), "tool_call"),
}


def cast(speakers: Counter[str], file: DataFile) -> dict[str, str]:
    """Returns each speaker's role. The one whom the path names, as ::NAME, is the assistant."""
    roles = {name: _ROLES.get(name.lower(), "") for name in speakers}
    if named := file.part.take(speakers):
        others = {name: "user" for name, role in roles.items() if role in ("", "assistant")}
        return roles | others | {named: "assistant"}
    if file.part.name or "" in roles.values() or "assistant" not in roles.values():
        names = ", ".join(f"{name!r:.40}" for name, _ in speakers.most_common(8))
        raise ArenoError(
            f"{file.path} looks like a conversation among {names}. To say whose messages the model "
            "should imitate, add ::NAME to the path."
        )
    return roles


def as_chat(messages: Iterable[Row]) -> Row:
    """Returns a row of `messages`. A side's consecutive plain texts become one turn."""
    turns: list[list[Row]] = []
    for message in messages:
        last = turns[-1][-1] if turns else {}
        if last.get("role") == message["role"] and _is_plain(last) and _is_plain(message):
            turns[-1].append(message)
        else:
            turns.append([message])
    return {"messages": [*map(_joined, turns)]}


def _is_plain(message: Row) -> bool:
    is_spoken = message["role"] in ("user", "assistant")
    return is_spoken and len(message) == 2 and isinstance(message["content"], str)


def _joined(turn: list[Row]) -> Row:
    if len(turn) == 1:
        return turn[0]
    return turn[0] | {"content": "\n".join(message["content"] for message in turn)}
