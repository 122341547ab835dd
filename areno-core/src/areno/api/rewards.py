from areno.compat.functions import compute_group_advantages
from areno.rewards.record import RewardRecord
from areno.rewards.spec import load_reward_fn

__all__ = ["RewardRecord", "compute_group_advantages", "load_reward_fn"]
