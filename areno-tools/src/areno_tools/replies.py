"""This module says whether a row, with our keys, already holds a reply."""

from areno.plugin import Row

LABEL_KEYS = ("label", "kto_tag")
_VERDICTS = ("true", "false", "1", "0", "1.0", "0.0")


def filled_keys(row: Row) -> set[str]:
    return {key for key, value in row.items() if value not in (None, "", [])}


def has_reply(row: Row) -> bool:
    has = filled_keys(row)
    ends_in_reply = "messages" in has and row["messages"][-1]["role"] == "assistant"
    return ends_in_reply or has >= {"prompt", "response"}


def has_judged_reply(row: Row) -> bool:
    """Returns whether the reply is marked good or bad, as for KTO."""
    labels = (str(row.get(key)).strip().lower() for key in LABEL_KEYS)
    return has_reply(row) and any(label in _VERDICTS for label in labels)
