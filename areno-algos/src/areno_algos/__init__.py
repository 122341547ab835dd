"""The stock algorithms, losses, advantages and rewards.

Flags are built from the algorithms' modules without importing torch, so those modules reach
their losses by name or import them late.
"""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 4
GROUP_ADVANTAGES = ("normalised", "centred", "leave_one_out", "gdpo")
_ALGORITHMS = {
    "grpo": "group:GRPO",
    "gspo": "group:GSPO",
    "dr_grpo": "group:DrGRPO",
    "rloo": "group:RLOO",
    "cispo": "group:CISPO",
    "dapo": "dapo:DAPO",
    "ppo": "ppo:PPO",
    "distill": "distill:Distill",
    "sft": "sft:SFT",
    "dpo": "dpo:DPO",
    "kto": "kto:KTO",
    "reward_model": "reward_model:RewardModel",
}
_REWARDS = {
    "math": "math_reward:MATH",
    "exact_match": "rewards:EXACT_MATCH",
    "fields": "fields_reward:FIELDS",
    "regex": "rewards:Regex",
    "json_schema": "rewards:JsonSchema",
    "length": "rewards:Length",
    "tool_call": "tool_call_reward:TOOL_CALL",
    "judge": "judge_reward:Judge",
}


@hookimpl
def areno_algorithms() -> Loaders:
    return {name: lazy(f"areno_algos.{target}") for name, target in _ALGORITHMS.items()}


@hookimpl
def areno_losses() -> Loaders:
    return {
        name: lazy(f"areno_algos.losses:{name}")
        for name in (*_ALGORITHMS, "clipped_value", "distill_top", "ipo", "simpo", "orpo")
    }


@hookimpl
def areno_advantages() -> Loaders:
    return {name: lazy(f"areno_algos.advantages:{name}") for name in GROUP_ADVANTAGES}


@hookimpl
def areno_rewards() -> Loaders:
    return {name: lazy(f"areno_algos.{target}") for name, target in _REWARDS.items()}
