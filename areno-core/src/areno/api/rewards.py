from areno.compat.functions import compute_group_advantages
from areno.run.rewards import RewardRecord, load_reward_fn

__all__ = ["RewardRecord", "compute_group_advantages", "load_reward_fn"]
