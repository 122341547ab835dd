"""This module loads the plugin API (plugin.pyi) lazily, so that a hook does not import torch."""

from areno.plugins.lazy import lazy_names

__getattr__, __dir__, __all__ = lazy_names(__name__, "plugin.pyi")
