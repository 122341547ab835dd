"""Says what kind of data a row is, so that a run with no --algo can choose one."""

from areno.plugin import Row, tools_of

LABEL_KEYS = ("label", "kto_tag")
VERDICTS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_LONGEST_ANSWER = 6  # words. No reward could match a longer one


def is_pair(row: Row) -> bool:
    return _filled(row) >= {"chosen", "rejected"}


def is_judged(row: Row) -> bool:
    """Returns whether the row has a reply that is marked good or bad. Where the reply is itself
    the label, as in a classifier's data, it is none."""
    labels = (str(row.get(key)).strip().lower() for key in LABEL_KEYS)
    is_label = str(row.get("response")).strip(" .\n").lower() in ("yes", "no", *VERDICTS)
    return _has_reply(row) and not is_label and any(label in VERDICTS for label in labels)


def is_to_imitate(row: Row) -> bool:
    has = _filled(row)
    if is_pair(row) or is_judged(row):
        return False
    if has >= {"prompt", "answer"} and _is_prose(row["answer"]) and not tools_of(row):
        return True
    return _has_reply(row) or bool("prompt" not in has and has & {"text", "input_ids"})


def _filled(row: Row) -> set[str]:
    return {key for key, value in row.items() if value not in (None, "", [])}


def _has_reply(row: Row) -> bool:
    has, messages = _filled(row), row.get("messages")
    is_chat = "messages" in has and isinstance(messages, list) and isinstance(messages[-1], dict)
    ends_in_reply = is_chat and row["messages"][-1].get("role") == "assistant"
    return ends_in_reply or has >= {"prompt", "response"}


def _is_prose(answer: object) -> bool:
    is_solution = any(mark in str(answer) for mark in ("####", "\\boxed"))
    return isinstance(answer, str) and len(answer.split()) > _LONGEST_ANSWER and not is_solution
