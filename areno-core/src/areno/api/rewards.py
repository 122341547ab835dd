"""The original AReno's helpers for rewards."""

from collections.abc import Sequence
from statistics import mean, pstdev

from areno.rewards.record import RewardRecord
from areno.rewards.spec import load_reward_fn

__all__ = ["RewardRecord", "compute_group_advantages", "load_reward_fn"]


def compute_group_advantages(rewards: Sequence[float], eps: float = 1e-8) -> list[float]:
    scores = [float(reward) for reward in rewards]
    centre, std = (mean(scores), pstdev(scores) + eps) if scores else (0, 1)
    return [(score - centre) / std if score != centre else 0.0 for score in scores]
