"""The plugin API's names in plugin.pyi load on first use, so a hook costs no torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("areno", __file__)
