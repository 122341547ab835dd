"""What our own distributions need beyond the plugin API. internal.pyi lists the names.

Any of them may change in any release. Our own distributions require core's exact version.
"""

from areno.plugins.lazy import lazy_names

__getattr__, __dir__, __all__ = lazy_names(__name__, "internal.pyi")
