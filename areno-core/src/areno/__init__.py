"""AReno post-trains language models.

This module, `areno.api`, `areno.models`, `areno.plugin` and `areno.testing` are public.
Every other module is internal, and may change in any release.
"""

from importlib import import_module
from typing import Any

import lazy_loader

_export, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
_MODULES = ("api", "models", "plugin", "testing")


def __getattr__(name: str) -> Any:
    return import_module(f"{__name__}.{name}") if name in _MODULES else _export(name)


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
