"""AReno post-trains language models.

What is public: this module, `areno.api`, `areno.models`, `areno.plugin` and `areno.testing`.
Every other module is internal, and may change in any release.
"""

from typing import TYPE_CHECKING

from areno.base.plugins.lazy import exporter

if TYPE_CHECKING:
    from areno.base.config import OptimizerConfig as OptimizerConfig
    from areno.base.config import RuntimeConfig as RuntimeConfig
    from areno.compat.trainer import Trainer as Trainer
    from areno.run.program import train as train

__all__, __getattr__ = exporter(__name__, __file__)
