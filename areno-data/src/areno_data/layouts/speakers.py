"""Gives the speakers of a conversation the roles of a chat."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from areno.plugin import ArenoError, DataFile, Row

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter", "customer", "client"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "chatbot"), "assistant"),
    **dict.fromkeys(("model", "ai", "agent"), "assistant"),
    "system": "system",
    "tool": "tool",
}


def cast(speakers: Counter[str], file: DataFile) -> dict[str, str]:
    """Returns each speaker's role. The one whom the path names, as ::NAME, is the assistant."""
    if named := file.part.take(speakers):
        return {name: "assistant" if name == named else "user" for name in speakers}
    roles = {name: _ROLES.get(name.lower(), "user") for name in speakers}
    if "assistant" not in roles.values() and "system" in roles.values():
        # In datasets of task-oriented dialogue, the side that answers is called the system.
        roles = {name: role.replace("system", "assistant") for name, role in roles.items()}
    if file.part.name or "assistant" not in roles.values():
        names = ", ".join(f"{name!r:.40}" for name, _ in speakers.most_common(8))
        raise ArenoError(
            f"{file.path} looks like a conversation among {names}. "
            "To say whose messages the model should imitate, add ::NAME to the path."
        )
    return roles


def as_chat(turns: Iterable[tuple[str, Any]]) -> Row:
    """Returns a row of roles and texts. A side's consecutive messages become one turn."""
    groups: list[tuple[str, list[Any]]] = []
    for role, text in turns:
        is_same_side = groups and groups[-1][0] == role and role != "tool"
        if is_same_side and isinstance(text, str) and isinstance(groups[-1][1][0], str):
            groups[-1][1].append(text)
        else:
            groups.append((role, [text]))
    return {
        "messages": [
            {"role": role, "content": "\n".join(texts) if len(texts) > 1 else texts[0]}
            for role, texts in groups
        ]
    }
