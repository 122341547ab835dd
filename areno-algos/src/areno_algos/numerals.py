"""Rewrites Unicode numerals in the ASCII forms that math-verify reads.

NFKC alone would change their values: it turns 2² into 22, and 1½ into eleven halves.
"""

import re
import unicodedata
from fractions import Fraction

# The minus sign, the fraction slash, and Arabic's decimal point, thousands mark and percent sign.
_SIGNS = {"\u2212": "-", "\u2044": "/", "\u066b": ".", "\u066c": ",", "\u066a": "%"}
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_POWER, _INDEX = "[⁰¹²³⁴-⁹⁺⁻ⁿ]+", "[₀-₉]+"
_FRACTION = "[¼-¾⅐-⅞]"
# Chinese and Japanese put no space around a number, and math-verify finds none without it.
_UNSPACED = re.compile("[\u3001-\u30ff\u4e00-\u9fff]+")
_CLAUSE_COMMA = re.compile(r"(?<=[0-9])\uff0c(?!\d{3}(?!\d))")


def as_latex(text: str) -> str:
    """Returns `text` with ASCII digits and signs, and with powers and fractions in LaTeX."""
    text = re.sub(_POWER, lambda power: f"^{{{_flattened(power[0])}}}", _with_ascii_digits(text))
    text = re.sub(_INDEX, lambda index: f"_{{{_flattened(index[0])}}}", text)
    return re.sub(
        _FRACTION, lambda part: r"\frac{{{}}}{{{}}}".format(*_flattened(part[0]).split("/")), text
    )


def as_prose(text: str) -> str:
    """Returns `text` with its numbers written as in an English sentence, such as 2^3 and 3/2."""
    text = _with_ascii_digits(_UNSPACED.sub(r" \g<0> ", _CLAUSE_COMMA.sub(", ", text)))
    text = re.sub(rf"(?<=\d){_POWER}", lambda power: f"^{_flattened(power[0])}", text)
    return re.sub(rf"(?<!\d)(?:(\d{{1,18}}) ?)?({_FRACTION})", _improper_fraction, text)


def _improper_fraction(mixed: re.Match[str]) -> str:
    return str(int(mixed[1] or 0) + Fraction(_flattened(mixed[2])))


def _flattened(text: str) -> str:
    return _with_ascii_digits(unicodedata.normalize("NFKC", text))


def _with_ascii_digits(text: str) -> str:
    """Replaces the decimal digits of every script, and every full-width form."""

    def narrow(found: re.Match[str]) -> str:
        if (character := found[0]).isdecimal():
            return str(unicodedata.decimal(character))
        if unicodedata.decomposition(character).startswith("<wide>"):
            return unicodedata.normalize("NFKC", character)
        return _SIGNS.get(character, character)

    return _NOT_ASCII.sub(narrow, text)
