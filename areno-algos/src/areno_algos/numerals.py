"""Rewrites Unicode numerals in the ASCII forms that math-verify reads.

NFKC alone would change their values: it turns 2² into 22, and 1½ into eleven halves.
"""

import re
import unicodedata
from fractions import Fraction

# The minus sign, two slashes, and Arabic's comma, decimal point, thousands mark and percent sign.
_SIGNS = str.maketrans("\u2212\u2044\u2215\u060c\u066b\u066c\u066a", "-//,.,%")
_DASH_AS_MINUS = re.compile(r"(?<!\w)[\u2010-\u2013](?=\d)")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)(?:[\u00a0\u2009\u202f]|\\,)(?=\d{3}(?!\d))")
_LONE_CHARACTER = re.compile(r"(?<!\w)[^\x00-\x7f](?!\w)")
_ROOT = re.compile(r"√(?:(\d+(?:\.\d+)?|[a-z])|\(([^()]*)\))")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_POWER, _INDEX = "[⁰¹²³⁴-⁹⁺⁻ⁿ]+", "[₀-₉]+"
_FRACTION = "[¼-¾⅐-⅞]"
# Chinese and Japanese put no space around a number, and math-verify finds none without it.
_UNSPACED = re.compile("[\u3001-\u30ff\u4e00-\u9fff]+")
_CLAUSE_COMMA = re.compile(r"(?<=[0-9])\uff0c(?!\d{3}(?!\d))")


def as_latex(text: str) -> str:
    """Returns `text` with ASCII digits and signs, and with powers, roots and fractions in LaTeX."""
    text = re.sub(_POWER, lambda power: f"^{{{_flattened(power[0])}}}", _with_ascii_digits(text))
    text = re.sub(_INDEX, lambda index: f"_{{{_flattened(index[0])}}}", text)
    text = _ROOT.sub(lambda root: rf"\sqrt{{{root[1] or root[2]}}}", text)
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
    """Replaces the digits of every script, and the signs and spaces that go with them."""
    text = _LONE_CHARACTER.sub(_whole_number, _THOUSANDS_SPACE.sub("", text))
    return _DASH_AS_MINUS.sub("-", _NOT_ASCII.sub(_in_ascii, text))


def _whole_number(found: re.Match[str]) -> str:
    """Returns the value of a numeral such as ⑫ or Ⅻ, and any other character as it is."""
    character = found[0]
    value = unicodedata.numeric(character, 0.5)
    is_whole = value.is_integer() and not re.match(f"{_POWER}|{_INDEX}", character)
    return str(int(value)) if is_whole and not character.isalpha() else character


def _in_ascii(found: re.Match[str]) -> str:
    if (character := found[0]).isdecimal():
        return str(unicodedata.decimal(character))
    if (category := unicodedata.category(character)) == "Cf":  # invisible, as a direction mark is
        return ""
    if category == "Zs" or unicodedata.decomposition(character).startswith("<wide>"):
        return unicodedata.normalize("NFKC", character)
    return character.translate(_SIGNS)
