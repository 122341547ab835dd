"""AReno post-trains language models. The SDK is `areno.api`; plugins use `areno.plugin`."""

from typing import TYPE_CHECKING

from areno.lazy import exporter

if TYPE_CHECKING:
    from areno.compat.trainer import Trainer as Trainer
    from areno.config import OptimizerConfig as OptimizerConfig
    from areno.config import RuntimeConfig as RuntimeConfig
    from areno.run.program import train as train

_HOMES = {
    "train": "areno.run.program",
    "Trainer": "areno.compat.trainer",
    "OptimizerConfig": "areno.config",
    "RuntimeConfig": "areno.config",
}
__all__ = list(_HOMES)
__getattr__ = exporter(__name__, _HOMES)
