"""AReno post-trains language models.

This module, `areno.api`, `areno.models`, `areno.plugin` and `areno.testing` are public.
Every other module is internal, and may change in any release.
"""

# Nothing is imported here, so that the command can catch Ctrl-C from its first moment.
__all__ = ["OptimizerConfig", "RuntimeConfig", "Trainer", "train"]
_MODULES = ("api", "models", "plugin", "testing")


def __getattr__(name: str) -> object:
    import importlib

    from areno.plugins.lazy import lazy_names

    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    return lazy_names(__name__, "__init__.pyi")[0](name)


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
