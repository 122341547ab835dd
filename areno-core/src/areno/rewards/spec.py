"""A reward spec is one parsed `--reward` value, of the form [WEIGHT*]TARGET[=ARGUMENT]."""

import inspect
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from areno.base.errors import ArenoError
from areno.base.secrets import quoted_error
from areno.plugins.usercode import (
    GivenObject,
    find_function,
    is_registered_name,
    load_function,
    split_target,
)

_WEIGHT = r"(?:\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*\*)?"
_SPEC = re.compile(_WEIGHT + r"([^=*]+)(?:=(.*))?", re.DOTALL)
# The path of a file that exists may hold any character.
_FILE_SPEC = re.compile(_WEIGHT + r"\s*((.+?\.py)(?::\w+)?)(?:=(?P<argument>.*))?", re.DOTALL)
_SETTINGS_SUFFIXES = (".json", ".toml")
# A file that names no function offers ours, verl's or OpenRLHF's.
_USUAL_NAMES = ("reward_fn", "compute_score", "reward_func")


def load_reward_fn(path: str | Path) -> Callable[..., Any]:
    return load_function(path, _USUAL_NAMES, "reward file")


@dataclass(frozen=True)
class RewardSpec:
    target: str
    weight: float = 1.0
    argument: str | None = None
    given: Callable[..., Any] | None = None  # a program's own object, which workers get by value

    @classmethod
    def parse(cls, text: str, folder: Path = Path()) -> Self:
        """Parses `text`, in which a relative path starts from `folder`."""
        if "\0" in text:
            raise ArenoError("A reward holds a NUL character. Remove it.")
        file = _FILE_SPEC.fullmatch(text)
        if file and os.path.isfile(folder / os.path.expanduser(file[3])):  # noqa: PTH111, PTH113
            return cls(file[2], float(file[1] or 1), file["argument"])
        parts = _SPEC.fullmatch(text)
        if not (parts and parts[2].strip()):
            start = text.partition("=")[0]
            raise ArenoError(f"The reward '{start}' is not of the form [WEIGHT*]NAME[=ARGUMENT].")
        given = text.value if isinstance(text, GivenObject) else None
        return cls(parts[2].strip(), float(parts[1] or 1), parts[3], given)

    def __str__(self) -> str:
        weight = "" if self.weight == 1 else f"{self.weight!r}*"
        return weight + self.target + ("" if self.argument is None else f"={self.argument}")

    @property
    def name(self) -> str:
        """Returns the name in metrics: the function's, or its file's for a plain `reward_fn`."""
        where, function = split_target(self.target)
        return (Path(where).stem if function in ("", "reward_fn") else function).strip("<>")

    @property
    def has_plain_argument(self) -> bool:
        """Returns whether a plugin says that its argument is no secret, as for a pattern."""
        with suppress(ArenoError):
            if is_registered_name(self.target):
                return getattr(find_function("rewards", self.target), "areno_plain_argument", False)
        return False

    def relative_to(self, folder: Path) -> Self:
        target, argument = self.target, self.argument
        if split_target(target)[0].endswith(".py") and not target.startswith("${"):
            target = str(folder / os.path.expanduser(target))  # noqa: PTH111 (Path raises)
        if argument and argument.endswith(_SETTINGS_SUFFIXES) and os.path.isfile(folder / argument):  # noqa: PTH113
            argument = str(folder / argument)
        return replace(self, target=target, argument=argument)

    def load(self) -> Callable[..., Any]:
        """Returns the reward function. A target that is a class is built with the argument."""
        found: Any = self.given or find_function("rewards", self.target, _USUAL_NAMES)
        if not issubclass(type(found), type):
            if self.argument is not None:
                raise ArenoError(f"The reward {self.target} takes no argument. Drop the '=...'.")
            return found
        arguments = [] if self.argument is None else [self.argument]
        try:
            inspect.signature(found).bind(*arguments)
        except TypeError as error:
            names = "".join(f"={name.upper()}" for name in inspect.signature(found).parameters)
            raise ArenoError(f"Write this reward as {self.target}{names}.") from error
        try:
            return found(*arguments)
        except Exception as error:
            cause = error if isinstance(error, ArenoError) else quoted_error(str(error))
            raise ArenoError(f"The reward {self.target} cannot be used: {cause}") from None
