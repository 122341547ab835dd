"""The SDK. Each installed loss is here too, as `<name>_loss_fn`."""

from typing import TYPE_CHECKING, Any

from areno.lazy import exporter
from areno.registry import installed

if TYPE_CHECKING:
    from areno.config import Areno as Areno
    from areno.config import ArenoConfig as ArenoConfig
    from areno.errors import ArenoError as ArenoError
    from areno.run.rewards import RewardRecord as RewardRecord
    from areno.sequences import RolloutResult as RolloutResult
    from areno.sequences import RolloutSequence as RolloutSequence
    from areno.sequences import SamplingParams as SamplingParams
    from areno.sequences import TrainSequence as TrainSequence
    from areno.session import RolloutSession as RolloutSession
    from areno.trainer import Trainer as Trainer

_HOMES = {
    "Areno": "areno.config",
    "ArenoConfig": "areno.config",
    "ArenoError": "areno.errors",
    "RewardRecord": "areno.run.rewards",
    "RolloutResult": "areno.sequences",
    "RolloutSequence": "areno.sequences",
    "RolloutSession": "areno.session",
    "SamplingParams": "areno.sequences",
    "TrainSequence": "areno.sequences",
    "Trainer": "areno.trainer",
}
__all__ = list(_HOMES)
_export = exporter(__name__, _HOMES)


def __getattr__(name: str) -> Any:
    if name.endswith("_loss_fn"):
        return installed().load("losses", name.removesuffix("_loss_fn"))
    return _export(name)
