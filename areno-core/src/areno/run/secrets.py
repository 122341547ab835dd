"""This module keeps keys and passwords out of a run's files, which people share."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

HIDDEN = "<hidden>"
_SHORTEST = 8  # hiding a shorter text everywhere would garble the logs
_NAME = r"(?:api_?key|key|token|secret|password|passwd|credentials?|auth|authorization)"
_SECRET_NAME = re.compile(rf"(?i)(?:^|[\W_]){_NAME}$")
# The one group of each alternative is the secret.
_SECRET = re.compile(
    r"\b((?:sk|gsk|xai|hf|gh[pousr]|github_pat|xox[abp])[-_](?=[\w-]*[A-Z\d])[\w-]{8,})(?![\w./-])"
    r"|://[^/\s:@]*:([^/\s@]+)@"
    r"|\bBearer ([\w.~+/=-]+)"
    rf"""|(?i:(?<![a-z]){_NAME})["']?\s*[=:]\s*["']?([^\s"'&,;}}]{{{_SHORTEST},}})"""
)
# A key has a long, unbroken run of letters and digits. A model's name is made of short words.
_LONG_WORD = re.compile(r"(?<![\w./-])[A-Za-z\d][\w-]{19,}(?![\w./-])")
_RANDOM_RUN = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{12}|^[\da-f-]{36}$")
# Other settings hold text for the model or paths, which a resume needs as they are.
_REWARD_KEYS = ("reward", "eval_reward")


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


class Secrets:
    """This class finds secrets in the settings and the environment, and hides them in text."""

    def __init__(self, settings: Mapping[str, Any], named: Collection[str] = ()) -> None:
        """`named` holds the rewards' arguments whose parameter has a name such as `api_key`."""
        self._named = {*named}
        found = {value for name, value in os.environ.items() if is_secret_name(name)}
        found = {value for value in found if not os.path.exists(value)}  # noqa: PTH110
        for key, value in settings.items():
            if isinstance(value, Mapping):
                found |= {*_in_table(value)}
            for term in value if key in _REWARD_KEYS else ():
                found |= {
                    *_in_text(term.partition("=")[2] if ":" in term.partition("=")[0] else "")
                }
        longest_first = sorted(found | self._named, key=len, reverse=True)
        self._known = [each for each in longest_first if len(each) >= _SHORTEST]

    def hide(self, value: Any) -> Any:
        """Returns a text, or a structure that JSON can hold, with its secrets replaced."""
        if isinstance(value, Mapping):
            return {key: self.hide(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self.hide, value)]
        for secret in self._known if isinstance(value, str) else ():
            value = value.replace(secret, HIDDEN)
        return value

    def hide_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        hidden = dict(settings)
        for key, value in settings.items():
            if isinstance(value, Mapping):
                hidden[key] = self.hide(value)
            elif key in _REWARD_KEYS:
                hidden[key] = [*map(self._hide_argument, value)]
        return hidden

    def _hide_argument(self, term: str) -> str:
        target, _, argument = term.partition("=")
        return f"{target}={HIDDEN}" if argument in self._named else self.hide(term)


def _in_text(text: str) -> Iterator[str]:
    yield from (secret for groups in _SECRET.findall(text) for secret in groups if secret)
    yield from filter(_RANDOM_RUN.search, _LONG_WORD.findall(text))


def _in_table(table: Mapping[str, Any]) -> Iterator[str]:
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from _in_table(value)
        elif isinstance(value, str):
            yield from [value] if is_secret_name(name) else _in_text(value)
