"""The `tool_call` reward compares a reply's tool calls with those that the row expects."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from areno.plugin import ArenoError, RewardRecord

# BFCL compares strings without their case, spacing and these marks.
_IGNORED = re.compile(r"[\s,./\-_*^]")
_ARGUMENT_KEYS = ("arguments", "input", "parameters", "params", "args")
_MOST_CALLS = 256  # each is compared with every call that is made
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_LIKE_A_CALL = re.compile(r"""(?i)tool.?call|<function|["']name["']\s*:|^\s*\[[\w.]+\(""")


@dataclass(frozen=True)
class _Expected:
    name: str
    arguments: dict[str, Any]
    lists_accepted: bool = False  # each argument is a list of accepted values, as in BFCL

    def matches(self, name: str, arguments: Any) -> bool:
        same = _is_accepted if self.lists_accepted else _is_same
        return name == self.name and same(arguments, self.arguments)


class ToolCallReward:
    """Gives 1 if the reply makes the expected calls, in any order, and no others."""

    def areno_check(self, record: RewardRecord) -> None:
        _expected_calls(record)

    def __call__(self, record: RewardRecord) -> float:
        expected = _expected_calls(record)
        if len(record.tool_calls) != len(expected):
            return 0.0
        made = [(call["name"], _unpacked(call["arguments"])) for call in record.tool_calls]
        fits = [[i for i, call in enumerate(made) if each.matches(*call)] for each in expected]
        return float(_can_pair_off(fits))


def _expected_calls(record: RewardRecord) -> list[_Expected]:
    for written in map(_unpacked, _candidates(record)):
        calls = [written] if isinstance(written, dict) else written
        if isinstance(calls, list):
            if len(calls) > _MOST_CALLS:
                raise ArenoError(f"the row expects over {_MOST_CALLS} tool calls. Split it.")
            return [_read_call(_unpacked(call)) for call in calls]
    raise ArenoError(
        "the row has no expected tool calls. Give them in its last reply, or as a list of "
        '{"name": ..., "arguments": ...} in the column that --answer-key names.'
    )


def _candidates(record: RewardRecord) -> Iterator[Any]:
    row = record.source_record
    replies = (
        row[key][-1]
        for key in ("response", "messages")
        if isinstance(row.get(key), list) and row[key]
    )
    reply: dict[str, Any] = next((each for each in replies if each.get("role") == "assistant"), {})
    if record.answer != reply.get("content"):
        yield record.answer
    yield from map(row.get, ("tool_calls", "answers"))
    text = str(reply.get("content", record.answer))
    closed = "".join(text.rpartition("</tool_call>")[:2])  # each unclosed tag would scan the rest
    if calls := reply.get("tool_calls") or _TAGGED_CALL.findall(closed):
        yield calls
    elif reply and not _LIKE_A_CALL.search(text):  # a plain reply says that no call is wanted
        yield []


def _read_call(call: Any) -> _Expected:
    function = call.get("function") or call if isinstance(call, dict) else {}
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        arguments = _unpacked(next(filter(None, map(function.get, _ARGUMENT_KEYS)), {}))
        if isinstance(arguments, dict):
            return _Expected(function["name"], _present(arguments))
    # In a Parquet file, each object has every other's keys too.
    if isinstance(call, dict) and len(call := _present(call)) == 1:
        ((name, accepted),) = call.items()
        if isinstance(accepted, dict) and all(
            isinstance(v, list) for v in _present(accepted).values()
        ):
            return _Expected(name, accepted, lists_accepted=True)
    raise ArenoError("an expected tool call needs a 'name' and 'arguments', or BFCL's form.")


def _is_same(given: Any, expected: Any) -> bool:
    """Compares JSON values. 1 equals 1.0 but not true, and a null field counts as absent."""
    if isinstance(given, dict) and isinstance(expected, dict):
        given, expected = _present(given), _present(expected)
        return given.keys() == expected.keys() and all(
            _is_same(given[k], expected[k]) for k in given
        )
    if isinstance(given, list) and isinstance(expected, list):
        return len(given) == len(expected) and all(map(_is_same, given, expected))
    return given == expected and isinstance(given, bool) == isinstance(expected, bool)


def _is_accepted(given: Any, expected: Any) -> bool:
    """Compares as BFCL does. An object lists each key's accepted values, where "" allows none."""
    if isinstance(given, dict) and isinstance(expected, dict):
        options = {k: v if isinstance(v, list) else [v] for k, v in _present(expected).items()}
        return given.keys() <= options.keys() and all(
            any(_is_accepted(given[key], each) for each in values) if key in given else "" in values
            for key, values in options.items()
        )
    if isinstance(given, list) and isinstance(expected, list):
        return len(given) == len(expected) and all(map(_is_accepted, given, expected))
    if isinstance(given, str) and isinstance(expected, str):
        return _folded(given) == _folded(expected)
    return _is_same(given, expected)


def _can_pair_off(fits: list[list[int]]) -> bool:
    """Returns whether each expected call can have its own one of the made calls that fit it."""
    owners: dict[int, int] = {}

    def claim(expected: int, tried: set[int]) -> bool:
        for made in (each for each in fits[expected] if each not in tried):
            tried.add(made)
            if made not in owners or claim(owners[made], tried):
                owners[made] = expected
                return True
        return False

    return all(claim(expected, set()) for expected in range(len(fits)))


def _folded(text: str) -> str:
    return _IGNORED.sub("", text).lower().replace("'", '"')


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _unpacked(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


TOOL_CALL = ToolCallReward()
