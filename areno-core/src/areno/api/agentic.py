"""The original AReno's agent types. They come with areno-serve."""

from typing import TYPE_CHECKING

from areno.plugins.lazy import lazy_names

if TYPE_CHECKING:
    from areno._sdk import *  # noqa: F403

_AGENTS = ["AgentBatch", "AgentItem", "AgentTrainBatch", "AgentTrajectory", "AgentTrajectoryTurn"]
_OTHERS = ["LossMaskPolicy", "RewardEvent", "RewardRecord", "RolloutSession"]
__getattr__, __dir__, __all__ = lazy_names(__name__, "_sdk.pyi", only=_AGENTS + _OTHERS)
