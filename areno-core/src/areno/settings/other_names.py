"""Suggestions for users who write a setting by its name in another tool, such as TRL or verl."""

import tomllib
from collections.abc import Callable, Collection
from importlib import resources


def answer_for(written: str, keys: Collection[str], spelling: Callable[[str], str]) -> str:
    """Returns " Did you mean ...?" with those of our `keys` that `written` stands for, or ""."""
    table = tomllib.loads(
        resources.files(__package__).joinpath("other_names.toml").read_text("utf-8")
    )
    name = written.partition("=")[0].strip("-+").replace("-", "_")

    def is_among(names: Collection[str]) -> bool:
        return any(f".{name}".endswith(f".{each}") for each in names)

    ours = [key for key in keys if is_among([key, *table["ours"].get(key, ())])]
    question = f" Did you mean {' or '.join(repr(spelling(key)) for key in ours)}?" * bool(ours)
    return question + "".join(
        f" {note}" for note, names in table["notes"].items() if is_among(names)
    )
