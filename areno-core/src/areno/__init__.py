"""AReno post-trains language models. The SDK is `areno.api`; plugins use `areno.plugin`."""

from typing import TYPE_CHECKING

from areno.lazy import exporter

if TYPE_CHECKING:
    from areno.trainer import Trainer

__all__ = ["Trainer"]
__getattr__ = exporter(__name__, {"Trainer": "areno.trainer"})
