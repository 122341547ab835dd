"""areno-kernels and areno-serve need the names in internal.pyi beyond the plugin API.

Any of them may change in any release. Our own distributions require core's exact version.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("areno", __file__)
