"""This module offers the original AReno's agent types."""

from typing import TYPE_CHECKING

from areno_serve.agents.types import (
    AgentBatch,
    AgentItem,
    AgentTrainBatch,
    AgentTrajectory,
    AgentTrajectoryTurn,
    LossMaskPolicy,
)
from areno.plugins.lazy import lazy_names
from areno.rewards.record import RewardEvent, RewardRecord

if TYPE_CHECKING:
    from areno.trainer.session import RolloutSession

__all__ = [
    "AgentBatch",
    "AgentItem",
    "AgentTrainBatch",
    "AgentTrajectory",
    "AgentTrajectoryTurn",
    "LossMaskPolicy",
    "RewardEvent",
    "RewardRecord",
    "RolloutSession",
]
__getattr__ = lazy_names(__name__, "_sdk.pyi", only=["RolloutSession"])[0]
__dir__ = __all__.copy
