"""Tiny checkpoints and conformance checks for a model plugin's tests. They need areno-tools."""

from areno.plugins.lazy import lazy_names

__getattr__, __dir__, __all__ = lazy_names(__name__, "testing.pyi")
