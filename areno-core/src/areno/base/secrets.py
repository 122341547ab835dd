"""Settings that name environment variables, and error messages that quote no secret.

Which settings may hold a secret follows from their types: see `settings/stored.py`. Nothing
here is applied to a row or a sample.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from areno.base.errors import ArenoError

HIDDEN = "<hidden>"
REFERENCE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)\}")
_SHORTEST = 6  # replacing shorter texts would garble every message
_PARTS = re.compile(r"[^\s?&=:@/,;\"'{}\[\]]{8,}")  # such as a URL's password
_LONG_CODE = re.compile(r"(?<![\w/.-])(?=[\w-]{16})[A-Za-z_-]*\d[\w-]*+(?!/|\.\w)")

_declared: dict[str, str] = {}  # each secret that this process was given, and its stand-in


def expanded(text: str) -> str:
    """Replaces each `${NAME}` with that variable's value. `$${NAME}` gives the text `${NAME}`."""

    def value_of(reference: re.Match[str]) -> str:
        is_escaped, name = reference.groups()
        if is_escaped:
            return reference[0][1:]
        if not (value := os.environ.get(name)):
            raise ArenoError(f"A setting names the variable {name}, which is not set. Set it.")
        declare_secret(value, reference[0])
        return value

    return REFERENCE.sub(value_of, text)


def names_variable(text: str) -> bool:
    return any(not is_escaped for is_escaped, _ in REFERENCE.findall(text))


def declare_secret(text: str, stand_in: str = HIDDEN) -> None:
    """Keeps `text`, and each long part of it, out of what `without_secrets` returns."""
    for secret in (text, *_PARTS.findall(text)):
        if _may_be_secret(secret):
            _declared.setdefault(secret, stand_in)


def without_secrets(text: str) -> str:
    """Replaces the declared secrets, and any variable's value, which users' code may have read."""
    return _replaced(text, _known_secrets())


def quoted_error(text: str) -> str:
    """Returns the text of an exception from users' code, which may also quote a key that the code
    itself holds. Any long word with a digit in it is therefore hidden too."""
    return _LONG_CODE.sub(HIDDEN, without_secrets(text))


def fields_without_secrets(value: Any) -> Any:
    """Applies `without_secrets` to each name and each string in nested JSON."""
    known = _known_secrets()

    def clean(each: Any) -> Any:
        if isinstance(each, dict):
            return {clean(key): clean(inner) for key, inner in each.items()}
        if isinstance(each, list):
            return [*map(clean, each)]
        return _replaced(each, known) if isinstance(each, str) else each

    return clean(value)


def map_texts(function: Callable[[str], Any], value: Any) -> Any:
    """Applies `function` to each string in nested lists and tables."""
    if isinstance(value, Mapping):
        return {key: map_texts(function, inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(function, inner) for inner in value]
    return function(value) if isinstance(value, str) else value


def _known_secrets() -> dict[str, str]:
    """Returns each one's stand-in, by its text and by its spellings in a URL."""
    plain = {
        value: f"${{{name}}}"
        for name, value in os.environ.items()
        if not _is_ordinary(name, value) and _may_be_secret(value)
    } | _declared
    return {
        spelling: stand_in
        for secret, stand_in in plain.items()
        for spelling in (secret, *(quote(secret, safe, errors="replace") for safe in ("", "/")))
    }


def _replaced(text: str, known: Mapping[str, str]) -> str:
    found = sorted((secret for secret in known if secret in text), key=len, reverse=True)
    pattern = "|".join(map(re.escape, found))
    return re.sub(pattern, lambda secret: known[secret[0]], text) if found else text


def _may_be_secret(text: str) -> bool:
    return len(text) >= _SHORTEST and not os.path.exists(text)  # noqa: PTH110 (Path raises)


def _is_ordinary(name: str, value: str) -> bool:
    """A short word is likely to name a user, a shell or a column, and a phrase to be a prompt."""
    is_phrase = name.startswith("ARENO_") and " " in value
    return is_phrase or len(value) < (10 if value.isalpha() else 8)
