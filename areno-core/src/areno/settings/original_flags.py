"""The original AReno took each of its flags with every algorithm. So where one of those has no
effect, it gets a notice, and any other flag an error."""

import logging

# These have no effect here with any algorithm. Each maps to whether it is a switch.
WITHOUT_EFFECT = {
    "drop_rollout_state": True,
    "train_tool_results": True,
    "decode_progress_interval_s": False,
}
_KEYS = {
    *WITHOUT_EFFECT,
    *("reward_fn_path", "agent_fn", "agent_timeout_s", "ref_ckpt", "critic_ckpt", "reward_ckpt"),
    *("n_samples", "max_prompt_tokens", "max_new_tokens", "max_running_prompts", "eager_decode"),
    *("temperature", "top_k", "top_p", "greedy", "gspo_clip_eps", "grpo_clip_eps", "dpo_beta"),
    *("clip_eps", "clip_ratio_c", "use_kl_loss", "kl_loss_coef", "kl_loss_type", "gamma", "lam"),
    *("critic_warmup_steps", "critic_lr", "value_clip_eps", "value_loss_coef"),
}


def ignore_if_original(key: str, label: str, reason: str) -> bool:
    """Returns whether the original had the setting `key`, and if so says that it is ignored."""
    if key in _KEYS:
        where = "in this AReno" if key in WITHOUT_EFFECT else reason
        logging.getLogger("areno").warning("%s has no effect %s, and is ignored.", label, where)
    return key in _KEYS
