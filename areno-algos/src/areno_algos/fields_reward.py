"""The reward for extraction: the share of the answer's fields that a reply has right."""

import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from areno.plugin import ArenoError, RewardRecord
from areno_algos.rewards import json_in

# A leading zero marks a code and not an amount.
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]\d{1,3})?")


def expected_fields(record: RewardRecord) -> dict[str, Any]:
    if not (answer := _object_in(record.answer)):
        raise ArenoError(
            "the row's answer is not a JSON object with fields. Name a column for each field, as "
            "in --answer-key city,date."
        )
    return dict(_leaves(answer))


class Fields:
    areno_check = staticmethod(expected_fields)

    def __call__(self, record: RewardRecord) -> dict[str, float]:
        reply = _object_in(record.reply)
        given = dict(_leaves(reply or {}))
        right = {
            name: float(reply is not None and _is_same(given.get(name), value))
            for name, value in expected_fields(record).items()
        }
        if "score" in right:  # that key is the total's
            right["score (field)"] = right.pop("score")
        return {"score": sum(right.values()) / len(right), **right}


FIELDS = Fields()


def _object_in(value: Any) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        value = json_in(value) if isinstance(value, str) else value
    return value if isinstance(value, dict) else None


def _leaves(fields: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    waiting = [*reversed(fields.items())]
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, dict) and value:
            waiting += [(f"{name}.{key}", inner) for key, inner in reversed(value.items())]
        else:
            yield name, value


def _is_same(given: Any, expected: Any) -> bool:
    if isinstance(given, list) and isinstance(expected, list):
        return len(given) == len(expected) and all(map(_is_same, given, expected))
    if isinstance(given, dict) and isinstance(expected, dict):
        return all(_is_same(given.get(key), value) for key, value in expected.items())
    is_nested = any(each and isinstance(each, list | dict) for each in (given, expected))
    if is_nested:
        return False
    texts = _as_text(given), _as_text(expected)
    # Two texts may be codes, such as the versions 1.1 and 1.10.
    has_number = any(type(each) in (int, float) for each in (given, expected))
    if has_number and all(map(_NUMBER.fullmatch, texts)):
        return Decimal(texts[0]) == Decimal(texts[1])
    return texts[0] == texts[1]


def _as_text(value: Any) -> str:
    """Returns a value without what a table cannot keep: its JSON type, and its spacing."""
    text = "" if value in (None, [], {}) else " ".join(str(value).split())
    return text.lower() if text.lower() in ("true", "false") else text
