"""This module loads the plugin API (plugin.pyi) lazily, so that a hook does not import torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("areno", __file__)
