"""The `math` reward compares a reply's final answer with the row's, through math-verify."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from areno.plugin import ArenoError, RewardRecord
from areno_algos.numerals import as_latex, as_prose
from areno_algos.rewards import accepted_answers

_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_CURRENCY = re.compile(r"\\\$|[€£¥₹]")
_DELIMITED = re.compile(r"\$[^$]+\$|\\boxed|\\[(\[]")
# A comma before three digits is taken for a thousands separator, unless it cannot be one.
_DECIMAL_COMMA = re.compile(r"-?(?:(?:\d{1,3}(?:[. ]\d{3})+|0),\d+|\d+,(?:\d{1,2}|\d{4,}))")
# Commas that can only be decimal ones, as in 1.234,5 and 1,05 and LaTeX's 1{,}5.
_SURELY_DECIMAL = re.compile(r"-?(?:[1-9]\d{0,2}(?:[. ]\d{3})+,\d+|\d+,0(?:\d|\d{3,}))")
_BRACED_COMMA = re.compile(r"(?<=\d)\{,\}(?=\d)(?!\d{3}(?!\d))")
_COMMA_NUMBER = re.compile(r"(?<![\d.,])(?<!_\{)\d[\d.]*(?:,\d[\d.]*)+")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+")
# One comma may be a decimal one, and 1,23,456 is how India groups digits.
_NUMBER_OR_LIST = re.compile(r"\d+,\d+|\d\d?(?:,\d\d)+,\d{3}")
# math-verify would add up the parts of 1 000, and of 1 2.
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:(?: \d{3})+|(?:\.\d{3}){2,})(?![\d/]|,\d)")
_SPACED_NUMBERS = re.compile(r"-?[\d.]+(?: +[\d.]+)+")
_BRACKETED = re.compile(r"(?:[(\[]|\\\{|\\langle)[^()\[\]]*(?:[)\]]|\\\}|\\rangle)")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")
# A number with a unit, such as "30 apples". Some words are part of the number.
_COUNTED = re.compile(r"(-?[\d.,]+) (?!pi\b|dozen|hundred|thousand|\w+illion)[a-z]{3,}")
_MANY_NUMBERS = re.compile(r"(?<!\d)(?:(\d++ ++)){64,}+")  # in a row, with only spaces between
_FEWEST_WORDS_OF_PROSE = 3  # between a reply's tags
_MOST_UNCLOSED = 32  # brackets that open a formula
_MOST_WORDS = 8  # a bare answer with more is prose


class MathReward:
    def areno_check(self, record: RewardRecord) -> None:
        _expected(record)

    def __call__(self, record: RewardRecord) -> float:
        tagged = [*filter(str.strip, _tagged(record.reply))]
        reply = tagged[-1] if tagged else record.reply
        found = [*map(_parsed, _readings(reply, bool(tagged)))]
        verify = _library().verify
        return float(any(verify(one, other) for one in _expected(record) for other in found))


def _expected(record: RewardRecord) -> list[Any]:
    answers = ((_tagged(a) or [a])[-1] for a in accepted_answers(record))
    if not (parsed := [*filter(None, map(_meaning, answers))]):
        raise ArenoError(
            "the row's answer is not mathematics. Give the final answer alone, after ####, or in "
            "\\boxed{}."
        )
    return parsed


def _tagged(text: str) -> list[str]:
    """Searches only up to the last closing tag, since each unclosed tag would scan the rest."""
    return _TAGGED.findall("".join(text.rpartition("</answer>")[:2]))


def _meaning(answer: str) -> list[Any]:
    """Parses a row's answer, which must have one meaning. Returns nothing for prose."""
    latex = _latex(answer)
    if _DELIMITED.search(latex):
        parsed = _parsed(latex)
        final = str(parsed[-1]) if parsed else ""  # the part that math-verify took for the answer
    elif "answer is" in latex.lower():
        parsed = _parsed(_CURRENCY.sub("", as_prose(answer)))
        final = latex.lower().rpartition("answer is")[2]
    elif len(_WORD.findall(latex)) <= _MOST_WORDS:
        final = _bare(latex)
        final = _with_point(final) if _SURELY_DECIMAL.fullmatch(final) else final
        parsed = _parsed(rf"\boxed{{{final}}}")
    else:
        return []
    numbers = (each.rstrip(".") for each in _COMMA_NUMBER.findall(_BRACKETED.sub("", final)))
    if any(_NUMBER_OR_LIST.fullmatch(each) and not _THOUSANDS.fullmatch(each) for each in numbers):
        raise ArenoError(
            "the row's answer is ambiguous, since a comma as in 1,2 may be part of a number or "
            "separate two. Write a number as 1.2, and a list as 1, 2 or a pair as (1, 2)."
        )
    if _SPACED_NUMBERS.fullmatch(final):
        raise ArenoError(
            "the row's answer is ambiguous, since only spaces separate its numbers. Write one "
            "number without them, and a list as 1, 2."
        )
    return parsed


def _readings(reply: str, is_tagged: bool) -> Iterator[str]:
    """Yields each way in which a reply may be meant, as math-verify reads it."""
    latex = _latex(reply)
    words = len(_WORD.findall(latex))
    is_formula = not words and ("\\" in latex or "^{" in latex or "_{" in latex)
    is_bare = words < _FEWEST_WORDS_OF_PROSE if is_tagged else is_formula
    if _DELIMITED.search(latex):
        yield latex
    elif not is_bare or "answer is" in latex.lower():
        yield _CURRENCY.sub("", as_prose(reply))
    else:
        yield rf"\boxed{{{(bare := _bare(latex))}}}"
        if _DECIMAL_COMMA.fullmatch(bare):  # 1,5 may be a pair, or one and a half
            yield rf"\boxed{{{_with_point(bare)}}}"


def _latex(text: str) -> str:
    latex = _GROUPED.sub(lambda number: _with_point(number[0]), as_latex(text))
    return _BRACED_COMMA.sub(".", _CURRENCY.sub("", latex))


def _bare(answer: str) -> str:
    """Strips an answer that is LaTeX with no delimiters. As prose, 2\\sqrt{3} would be 2."""
    answer = answer.replace("$", "").strip().strip(" *").rstrip(".\u3002")
    return counted[1] if (counted := _COUNTED.fullmatch(answer)) else answer


def _with_point(number: str) -> str:
    return re.sub("[. ]", "", number).replace(",", ".")


@lru_cache(maxsize=256)  # a group's samples share their answer
def _parsed(text: str) -> list[Any]:
    """Thins out the repetitions of a degenerate reply, on which math-verify is quadratic."""
    text = _MANY_NUMBERS.sub(r"\1", text)
    for opener, closer in (("\\(", "\\)"), ("\\[", "\\]")):
        closed, last, rest = text.rpartition(closer)
        if rest.count(opener) > _MOST_UNCLOSED:
            text = closed + last + rest.replace(opener, " ")
    return _library().parse(text)


def _library() -> Any:
    try:
        import math_verify
    except ImportError:
        raise ArenoError("--reward math needs `pip install math-verify`.") from None
    return math_verify


MATH = MathReward()
