"""The SDK. Each installed loss is here too, as `<name>_loss_fn`."""

from typing import TYPE_CHECKING, Any

from areno.base.plugins.lazy import exporter
from areno.base.plugins.registry import hints, installed

if TYPE_CHECKING:
    from areno.agents.types import AgentBatch as AgentBatch
    from areno.agents.types import AgentItem as AgentItem
    from areno.agents.types import AgentTrainBatch as AgentTrainBatch
    from areno.agents.types import AgentTrajectory as AgentTrajectory
    from areno.agents.types import AgentTrajectoryTurn as AgentTrajectoryTurn
    from areno.agents.types import LossMaskPolicy as LossMaskPolicy
    from areno.base.config import LoraConfig as LoraConfig
    from areno.base.errors import ArenoError as ArenoError
    from areno.batch.sequences import RolloutResult as RolloutResult
    from areno.batch.sequences import RolloutSequence as RolloutSequence
    from areno.batch.sequences import SamplingParams as SamplingParams
    from areno.batch.sequences import TrainSequence as TrainSequence
    from areno.compat.algorithms import AlgorithmSpec as AlgorithmSpec
    from areno.compat.algorithms import get_algorithm as get_algorithm
    from areno.compat.algorithms import list_algorithms as list_algorithms
    from areno.compat.algorithms import register_algorithm as register_algorithm
    from areno.compat.config import Areno as Areno
    from areno.compat.config import ArenoConfig as ArenoConfig
    from areno.compat.config import DefaultBackend as DefaultBackend
    from areno.compat.trainer import PromptBatch as PromptBatch
    from areno.compat.trainer import PromptItem as PromptItem
    from areno.compat.trainer import Trainer as Trainer
    from areno.rewards.record import RewardEvent as RewardEvent
    from areno.rewards.record import RewardRecord as RewardRecord
    from areno.trainer.session import RolloutSession as RolloutSession

_names, _export = exporter(__name__, __file__)
__all__ = [*_names, *(f"{name}_loss_fn" for name in installed().names("losses"))]


def __getattr__(name: str) -> Any:
    loss = name.removesuffix("_loss_fn")
    # A stock loss that is missing gets the error that says what to install.
    stock = (name for names in hints()["losses"].values() for name in names)
    if loss != name and loss in (*installed().names("losses"), *stock):
        return installed().load("losses", loss)
    return _export(name)
