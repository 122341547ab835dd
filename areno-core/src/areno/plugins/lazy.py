"""Lazy exports. A public module lists its names in a stub, and imports each on first use."""

import ast
from collections.abc import Callable
from importlib import import_module, resources
from importlib.util import find_spec
from typing import Any

from areno.base.errors import ArenoError


def lazy_names(
    module: str, stub: str, only: list[str] | None = None
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Returns `__getattr__`, `__dir__` and `__all__` for `module`. A name may be defined in
    another of our distributions, and then says which to install if that is missing."""
    homes = {
        alias.name: "areno." * node.level + str(node.module)
        for node in ast.parse(resources.files("areno").joinpath(stub).read_text()).body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if only is None or alias.name in only
    }
    names = [name for name, home in homes.items() if find_spec(home.partition(".")[0])]

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        if name not in names:
            needed = homes[name].partition(".")[0].replace("_", "-")
            raise ArenoError(f"{module}.{name} is not installed. {how_to_install(needed)}")
        return getattr(import_module(homes[name]), name)

    return get, names.copy, names


def how_to_install(distribution: str) -> str:
    return f"Install {distribution}: `pip install ./{distribution}` in a clone of AReno."
