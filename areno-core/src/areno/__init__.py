"""AReno post-trains language models.

This module, `areno.api`, `areno.models`, `areno.plugin` and `areno.testing` are public.
Every other module is internal, and may change in any release.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
