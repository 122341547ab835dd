"""The plugin API. plugin.pyi lists its names, which load lazily so that hooks stay light."""

from areno.plugins.lazy import lazy_names

__getattr__, __dir__, __all__ = lazy_names(__name__, "plugin.pyi")
