"""This module offers names from all over core in one module, and imports each on first use."""

import sys
from collections.abc import Callable
from importlib import resources
from typing import Any

import lazy_loader


def lazy_names(
    module: str, stub: str, only: list[str] | None = None
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Returns `__getattr__`, `__dir__` and `__all__` for `module`, from one of core's stubs."""
    load, _, names = lazy_loader.attach_stub("areno", str(resources.files("areno") / stub))
    names = only or names

    def get(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        found = load(name)
        vars(sys.modules["areno"]).pop(
            name, None
        )  # the library keeps it there, where it would look public
        return found

    return get, names.copy, names
