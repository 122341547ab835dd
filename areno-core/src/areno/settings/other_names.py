"""Settings as other tools name them: TRL's and verl's, and the original AReno's.

The original took each of its flags with every algorithm. So where one of those has no effect, it
gets a notice, and any other flag an error.
"""

import logging
import tomllib
from collections.abc import Callable, Collection
from importlib import resources


def answer_for(written: str, keys: Collection[str], spelling: Callable[[str], str]) -> str:
    """Returns " Did you mean ...?" with those of our `keys` that `written` stands for, or ""."""
    table = tomllib.loads(
        resources.files(__package__).joinpath("other_names.toml").read_text("utf-8")
    )
    name = written.partition("=")[0].strip("-+").replace("-", "_")

    def is_among(names: Collection[str]) -> bool:
        return any(f".{name}".endswith(f".{each}") for each in names)

    ours = [key for key in keys if is_among([key, *table["ours"].get(key, ())])]
    question = f" Did you mean {' or '.join(repr(spelling(key)) for key in ours)}?" * bool(ours)
    return question + "".join(
        f" {note}" for note, names in table["notes"].items() if is_among(names)
    )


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
