"""The allow-list of settings for what people share: reports, model cards and generated rows."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from areno.internal import HIDDEN, RewardSpec, SettingsHeader, algorithm_label, map_texts

_ADDRESS = re.compile(r"://|\?|:[^/]*@")  # with a scheme, a query or a password
_DATASET_KEYS = ("dataset_path", "eval_dataset_path", "mix")
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+(@[\w./-]+)?(:[\w.-]*(:[\w.%:\[\]+-]+)?)?")
_PLAIN_NAME = re.compile(r"[\w .,+:@*<>\[\]%-]+")
# The text settings that may be shared, besides those with fixed choices and the names of inputs.
_SHARED = (
    *("device", "dtype", "quantize", "model_impl", "tool_parser", "lr_decay_style"),
    *("lora_target_modules", "lora_modules_to_save"),
)
_INPUT_KEY = re.compile(r"(\w+_)?(ckpt|dataset_path|fn|fn_path)|lora_adapter_path|mix|speculate")
_NOT_SHARED = {*SettingsHeader.__annotations__, "save_path", "metrics_log_dir", "port"}


def shared_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a report, a model card or a generated row may say of `stored` settings: numbers,
    switches and choices, and the bare names of the inputs and the rewards."""
    allowed, shared = {*_SHARED, *stored.get("choices", ())}, {}
    # Format version 1 stored whatever text a loader was given.
    is_unchecked = stored.get("format_version") == 1 and stored.get("dataset_loader_fn")
    for key, value in stored.items():
        if key in _NOT_SHARED:
            continue
        if value is None or isinstance(value, int | float) or key in allowed:
            shared[key] = value
        elif key == "algo":
            shared[key] = algorithm_label(value)
        elif key in ("reward", "eval_reward"):
            shared[key] = map_texts(_reward_name, value)
        elif key in _DATASET_KEYS and is_unchecked:
            shared[key] = map_texts(lambda _: HIDDEN, value)
        elif _INPUT_KEY.fullmatch(key):
            shared[key] = map_texts(_input_name, value)
    return shared


def _reward_name(term: str) -> str:
    spec = RewardSpec.parse(term)
    return str(RewardSpec(Path(spec.target).name, spec.weight))


def _input_name(text: str) -> str:
    """Returns a hub id, or a path's last name. A run's checkpoint keeps the run's name."""
    weight, star, location = text.rpartition("*")
    path = Path(location)
    is_checkpoint = re.fullmatch(r"best|final|step_\d+", path.name)
    if (_HUB_ID.fullmatch(location) and not location.startswith(".")) or re.fullmatch(
        r"\$\{\w+\}", text
    ):
        return text
    names = path.parts[-2:] if is_checkpoint else path.parts[-1:]
    is_plain = not _ADDRESS.search(text) and all(map(_PLAIN_NAME.fullmatch, names))
    return weight + star + ("/".join(names) or location) if is_plain else HIDDEN
