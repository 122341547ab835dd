"""Names that are imported on first use, so that flags and plugin lists cost no torch import."""

import ast
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any


def lazy(target: str) -> Callable[[], Any]:
    """A loader for `"package.module:name"`, as a hook returns it."""
    return partial(resolve_name, target)


def exporter(module: str, file: str) -> tuple[list[str], Callable[[str], Any]]:
    """The names that a module imports under `if TYPE_CHECKING`, and a `__getattr__` for them."""
    blocks = (node for node in ast.parse(Path(file).read_bytes()).body if isinstance(node, ast.If))
    imports = (node for block in blocks for node in block.body if isinstance(node, ast.ImportFrom))
    homes = {alias.name: node.module for node in imports for alias in node.names}

    def export(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return resolve_name(f"{homes[name]}:{name}")

    return list(homes), export
