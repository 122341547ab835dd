"""Detection of the kind of a dataset, so that a run with no --algo can choose an algorithm."""

from collections.abc import Callable, Sequence

from areno.plugin import Row, tools_of

LABEL_KEYS = ("label", "kto_tag")
VERDICTS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_SAID = VERDICTS | {"yes": True, "no": False}
_LONGEST_ANSWER = 6  # words. No reward could match a longer one


def are_pairs(rows: Sequence[Row]) -> bool:
    return _mostly(rows, lambda row: _filled(row) >= {"chosen", "rejected"})


def are_judged(rows: Sequence[Row]) -> bool:
    """Returns whether the replies are marked good or bad. In a classifier's data, where each reply
    is a yes or a no that repeats its label, they are not."""
    said = {
        (_SAID.get(str(row.get("response")).strip(" .\n").lower()), _verdict(row)) for row in rows
    }
    repeats_labels = said == {(True, True), (False, False)}
    return not repeats_labels and _mostly(
        rows, lambda row: _has_reply(row) and _verdict(row) is not None
    )


def are_to_imitate(rows: Sequence[Row]) -> bool:
    return not (are_pairs(rows) or are_judged(rows)) and _mostly(rows, _has_text)


def _mostly(rows: Sequence[Row], holds: Callable[[Row], bool]) -> bool:
    return 2 * sum(map(holds, rows)) > len(rows)


def _verdict(row: Row) -> bool | None:
    labels = (str(row.get(key)).strip().lower() for key in LABEL_KEYS)
    return next((VERDICTS[label] for label in labels if label in VERDICTS), None)


def _has_text(row: Row) -> bool:
    has = _filled(row)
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
