"""Settings that name environment variables, and error messages that quote no secret.

Which settings may hold a secret follows from their types: see `run/stored_settings.py`. Nothing
here is applied to a row or a sample.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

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


def declare_secret(text: str, stand_in: str = HIDDEN) -> None:
    """Keeps `text`, and each long part of it, out of what `without_secrets` returns."""
    for secret in (text, *_PARTS.findall(text)):
        if _may_be_secret(secret):
            _declared.setdefault(secret, stand_in)


def without_secrets(text: str) -> str:
    """Replaces the declared secrets, and any variable's value, which users' code may have read."""
    found = {
        value: f"${{{name}}}"
        for name, value in os.environ.items()
        if value in text and _may_be_secret(value) and not _is_ordinary(name, value)
    } | {secret: stand_in for secret, stand_in in _declared.items() if secret in text}
    pattern = "|".join(map(re.escape, sorted(found, key=len, reverse=True)))
    return re.sub(pattern, lambda secret: found[secret[0]], text) if found else text


def quoted_error(text: str) -> str:
    """Returns the text of an exception from users' code, which may also quote a key that the code
    itself holds. Any long word with a digit in it is therefore hidden too."""
    return _LONG_CODE.sub(HIDDEN, without_secrets(text))


def map_texts(function: Callable[[str], Any], value: Any) -> Any:
    """Applies `function` to each string in nested lists and tables."""
    if isinstance(value, Mapping):
        return {key: map_texts(function, inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(function, inner) for inner in value]
    return function(value) if isinstance(value, str) else value


def _may_be_secret(text: str) -> bool:
    return len(text) >= _SHORTEST and not os.path.exists(text)  # noqa: PTH110 (Path raises)


def _is_ordinary(name: str, value: str) -> bool:
    """Our own variables are settings, and a short word is likely to name a user or a shell."""
    return name.startswith("ARENO_") or len(value) < (10 if value.isalpha() else 8)
