"""Names that are imported on first use, so that flags and plugin lists cost no torch import."""

from collections.abc import Callable, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any


def lazy(target: str) -> Callable[[], Any]:
    """A loader for `"package.module:name"`, as a hook returns it."""
    return partial(resolve_name, target)


def exporter(module: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for `module` that takes each name from its home module."""

    def export(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return resolve_name(f"{homes[name]}:{name}")

    return export
