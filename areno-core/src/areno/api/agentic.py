"""The original's agent types."""

from typing import TYPE_CHECKING

from areno.agents.types import (
    AgentBatch,
    AgentItem,
    AgentTrainBatch,
    AgentTrajectory,
    AgentTrajectoryTurn,
    LossMaskPolicy,
)
from areno.base.plugins.lazy import exporter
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
_, __getattr__ = exporter(__name__, __file__)
