"""This module offers the original AReno's agent types."""

from typing import TYPE_CHECKING

import lazy_loader

from areno.agents.types import (
    AgentBatch,
    AgentItem,
    AgentTrainBatch,
    AgentTrajectory,
    AgentTrajectoryTurn,
    LossMaskPolicy,
)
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
__getattr__, *_ = lazy_loader.attach("areno", submod_attrs={"trainer.session": ["RolloutSession"]})
