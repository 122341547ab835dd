"""This module says whether a row, with our keys, holds a reply that is marked good or bad."""

from areno.plugin import Row

LABEL_KEYS = ("label", "kto_tag")
_VERDICTS = ("true", "false", "1", "0", "1.0", "0.0")


def has_judged_reply(row: Row) -> bool:
    ends_in_reply = row.get("messages") and row["messages"][-1]["role"] == "assistant"
    has_reply = ends_in_reply or row.get("response") not in (None, "", [])
    return bool(has_reply) and any(str(row.get(k)).strip().lower() in _VERDICTS for k in LABEL_KEYS)
