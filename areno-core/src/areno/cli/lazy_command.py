"""A plugin's command can be listed without building its flags, which would import pydantic."""

from functools import cached_property
from pkgutil import resolve_name

import click


class LazyCommand(click.Command):
    def __init__(self, name: str, summary: str, target: str) -> None:
        """`target` names the real command, as "package.module:name"."""
        super().__init__(name, help=summary)
        self._target = target

    @cached_property
    def command(self) -> click.Command:
        return resolve_name(self._target)
