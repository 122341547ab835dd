"""The `math` reward compares a reply's final answer with the row's, through math-verify."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from areno.plugin import ArenoError, RewardRecord
from areno_algos.rewards import accepted_answers

_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_CURRENCY = re.compile(r"\\\$|[€£¥₹]")
_DELIMITED = re.compile(r"\$[^$]+\$|\\boxed|\\[(\[]")
# A comma before three digits is taken for a thousands separator, unless it cannot be one.
_DECIMAL_COMMA = re.compile(r"-?(?:(?:\d{1,3}(?:[. ]\d{3})+|0),\d+|\d+,(?:\d{1,2}|\d{4,}))")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")
# This is a number with a unit, such as "30 apples". Some words are part of the number.
_COUNTED = re.compile(r"(-?[\d.,]+) (?!pi\b|dozen|hundred|thousand|\w+illion)[a-z]{3,}")
_FEWEST_WORDS_OF_PROSE = 3  # between a reply's tags
_MOST_WORDS = 8  # a bare answer with more is prose


class MathReward:
    def areno_check(self, record: RewardRecord) -> None:
        _expected(record)

    def __call__(self, record: RewardRecord) -> float:
        tagged = [*filter(str.strip, _TAGGED.findall(record.reply))]
        reply = _CURRENCY.sub("", tagged[-1] if tagged else record.reply)
        words = len(_WORD.findall(reply))
        is_bare = words < _FEWEST_WORDS_OF_PROSE if tagged else "\\" in reply and not words
        found = [*map(_parsed, _readings(reply) if is_bare else [reply])]
        verify = _library().verify
        return float(any(verify(one, other) for one in _expected(record) for other in found))


def _expected(record: RewardRecord) -> list[Any]:
    answers = ((_TAGGED.findall(a) or [a])[-1].strip() for a in accepted_answers(record))
    if not (parsed := [*filter(None, (_parsed(r) for a in answers for r in _readings(a)))]):
        raise ArenoError(
            "the row's answer is not mathematics. Give the final answer alone, after ####, or in "
            "\\boxed{}."
        )
    return parsed


def _readings(answer: str) -> Iterator[str]:
    """Yields each way in which an answer may be meant, as math-verify reads it."""
    answer = _CURRENCY.sub("", answer).strip()
    if _DELIMITED.search(answer) or "answer is" in answer.lower():
        yield answer
    elif len(_WORD.findall(answer)) <= _MOST_WORDS:
        # A bare answer is LaTeX with no delimiters; parsed as prose, 2\sqrt{3} would be 2.
        answer = answer.replace("$", "").strip(" *").removesuffix(".")
        answer = counted[1] if (counted := _COUNTED.fullmatch(answer)) else answer
        yield rf"\boxed{{{answer}}}"
        if _DECIMAL_COMMA.fullmatch(answer):  # 1,5 may be a pair, or one and a half
            yield rf"\boxed{{{re.sub('[. ]', '', answer).replace(',', '.')}}}"


@lru_cache(maxsize=256)  # a group's samples share their answer
def _parsed(text: str) -> list[Any]:
    return _library().parse(text)


def _library() -> Any:
    try:
        import math_verify
    except ImportError:
        raise ArenoError("--reward math needs `pip install math-verify`.") from None
    return math_verify


MATH = MathReward()
