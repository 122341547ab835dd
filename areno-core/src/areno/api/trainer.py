"""The original AReno also offered these names of `areno.api` here."""

from areno.plugins.lazy import lazy_names

__getattr__, __dir__, __all__ = lazy_names(__name__, "_sdk.pyi", only=["Trainer"])
