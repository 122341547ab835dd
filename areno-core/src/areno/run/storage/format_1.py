"""Spells out what the settings of a run in format version 1 left unsaid."""

from pathlib import Path
from typing import Any

from areno.hardware.device import HOST, choose_device


def upgraded(stored: dict[str, Any], device: str) -> dict[str, Any]:
    stored = {"max_image_pixels": 0} | stored  # in any version, a run without it had no limit
    if stored["format_version"] > 1:
        return stored
    settings = {"chunk_tokens": 0, "reward_whole_turn": False} | stored
    unsaid: dict[str, Any] = {"eval_share": 0.0, "eval_interval": 0, "keep_checkpoints": 0}
    unsaid["min_lr"] = min(1e-7, stored["lr"])
    if stored["dataset_path"] and not stored["max_steps"]:
        unsaid["epochs"] = 10
    if stored.get("lora_adapter_path"):  # every other model was the base, without the adapter
        base = Path(stored["directory"], stored["ckpt"])
        name = str(base) if base.exists() else stored["ckpt"]
        unsaid |= {"ref_ckpt": name, "critic_ckpt": name}
    settings |= {key: value for key, value in unsaid.items() if stored.get(key) is None}
    if stored.get("dtype", "auto") == "auto" and choose_device(device) == HOST:
        settings["dtype"] = "float32"
    for key, name in stored.items():  # a run stood for its last checkpoint
        if key.endswith("ckpt") and name and Path(stored["directory"], name, "final").is_dir():
            settings[key] = f"{name}/final"
    # No decay spanned its run, so none follows a new length.
    return settings | {"given": [*stored["given"], "lr_decay_steps"]}
