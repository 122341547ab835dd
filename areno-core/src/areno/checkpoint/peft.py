"""This module reads and writes LoRA adapters in `peft`'s format."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from areno.base.errors import ArenoError
from areno.checkpoint.export import refuse_non_finite, staged, write_json
from areno.checkpoint.source import ADAPTER_FILE, Source, read_json
from areno.checkpoint.weights import NamedShards, read_into, whole_tensors
from areno.distributed.group import Group
from areno.nn.adapter import Place
from areno.nn.lora import LowRank
from areno.nn.sharding import parameter_shards

_WEIGHTS_FILE = "adapter_model.safetensors"
_LETTERS = {"down": "A", "up": "B"}
# These peft settings would change what the adapter computes.
_UNSUPPORTED = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "fan_in_fan_out",
)


@dataclass(frozen=True)
class Lora:
    """A `Lora` holds a model's adapters, keyed by the checkpoint's name of each projection."""

    adapters: dict[str, LowRank]
    rank: int
    scale: float
    tp: Group

    def parameter_shards(self) -> NamedShards:
        named = defaultdict(list)
        for name, adapter in self.adapters.items():
            for shard in parameter_shards(adapter):
                named[f"base_model.model.{name}.lora_{_LETTERS[shard.leaf]}.weight"].append(shard)
        return named

    @torch.no_grad()
    def load(self, folder: Path, model_name: str) -> None:
        own = {in_any_wrapper(name): shards for name, shards in self.parameter_shards().items()}
        with safe_open(folder / _WEIGHTS_FILE, "pt") as file:
            names = file.keys()
            stored = {in_any_wrapper(name): name for name in names}
            for key in sorted({*own, *stored}):
                name = stored.get(key, key)
                is_in_both = key in own and key in stored
                if not (is_in_both and read_into(own[key], file.get_slice(name), Place(name))):
                    raise ArenoError(
                        f"The adapter {folder} does not fit {model_name}, at {name}. It must be "
                        "made for this model, and adapt only its layers' projections."
                    )

    def save(self, source: Source, folder: Path) -> None:
        tensors = whole_tensors(self.parameter_shards(), self.tp)
        if self.tp.rank:
            return
        refuse_non_finite(tensors.values())
        settings = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": source.location,
            "r": self.rank,
            "lora_alpha": self.scale * self.rank,
            "target_modules": sorted(self.adapters),
        }
        with staged(folder, source) as stage:
            (stage / "config.json").unlink()  # with it, the folder would pass for a whole model
            save_file(tensors, stage / _WEIGHTS_FILE, {"format": "pt"})
            write_json(stage / ADAPTER_FILE, settings)


def in_any_wrapper(name: str) -> str:
    """Returns a tensor's name without the wrappers that it starts with. They differ with the class
    that `peft` was given: a model with a vision tower may be loaded with it or without."""
    return re.sub(r"^((base_model|model|language_model)\.)+", "", name)


def base_of(adapter_folder: Path) -> str:
    if not (base := _settings(adapter_folder).get("base_model_name_or_path")):
        raise ArenoError(f"{adapter_folder} does not name its base model. Give it with --ckpt.")
    return str(base)


def _settings(folder: Path) -> dict[str, Any]:
    if not (folder / ADAPTER_FILE).is_file():
        hint = f" Did you mean {folder / 'final'}?" if (folder / "final").is_dir() else ""
        raise ArenoError(f"{folder} is not a LoRA adapter's folder: no {ADAPTER_FILE}.{hint}")
    return read_json(folder / ADAPTER_FILE)


def read_adapter(folder: Path) -> tuple[int, float, list[str]]:
    settings = _settings(folder)
    used = [key for key in _UNSUPPORTED if settings.get(key)]
    # Other initialisations alter the base model too.
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian"):
        used.append("init_lora_weights")
    if settings.get("peft_type") != "LORA":
        used.append("peft_type")
    if used:
        raise ArenoError(f"{folder} is not plain LoRA (see its {used[0]}). Merge it with peft.")
    rank = settings.get("r", 8)
    scale = settings.get("lora_alpha", 8) / (
        math.sqrt(rank) if settings.get("use_rslora") else rank
    )
    try:
        with safe_open(folder / _WEIGHTS_FILE, "pt") as file:
            return rank, scale, file.keys()
    except (SafetensorError, OSError) as error:
        raise ArenoError(f"Cannot read {folder / _WEIGHTS_FILE}: {error}") from error
