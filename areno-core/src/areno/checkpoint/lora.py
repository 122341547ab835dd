"""Puts LoRA adapters on a model, and reads and writes them in `peft`'s format."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from areno.base.config import LoraConfig
from areno.base.errors import ArenoError, did_you_mean
from areno.checkpoint.export import export_model, staged, write_json
from areno.checkpoint.source import ADAPTER_FILE, Source, read_json
from areno.checkpoint.templates import customise_chat
from areno.checkpoint.weights import (
    Named,
    checkpoint_name,
    load_model,
    named_views,
    read_into,
    whole_tensors,
)
from areno.distributed.group import Group
from areno.nn.adapter import Place
from areno.nn.decoder import Decoder
from areno.nn.layers import Linear
from areno.nn.lora import Adapters, LowRank
from areno.nn.sharding import pieces, shrink

_WEIGHTS_FILE = "adapter_model.safetensors"
_LETTERS = {"down": "A", "up": "B"}
# peft settings that would change what the adapter computes.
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
    """A model's adapters, by the checkpoint's name of the projection that each adapts."""

    adapters: dict[str, LowRank]
    rank: int
    scale: float
    tp: Group

    def pieces(self) -> Named:
        named = defaultdict(list)
        for name, adapter in self.adapters.items():
            for piece in pieces(adapter):
                named[f"base_model.model.{name}.lora_{_LETTERS[piece.leaf]}.weight"].append(piece)
        return named

    @torch.no_grad()
    def load(self, folder: Path, model_name: str) -> None:
        own = self.pieces()
        with safe_open(folder / _WEIGHTS_FILE, "pt") as file:
            for name in sorted({*own, *file.keys()}):
                is_in_both = name in own.keys() & file.keys()
                if not (is_in_both and read_into(own[name], file.get_slice(name), Place(name))):
                    raise ArenoError(
                        f"The adapter {folder} does not fit {model_name}, at {name}. It must be "
                        "made for this model, and adapt only its layers' projections."
                    )

    def save(self, source: Source, folder: Path) -> None:
        tensors = whole_tensors(self.pieces(), self.tp)
        if self.tp.rank:
            return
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


def attach_lora(model: Decoder, source: Source, config: LoraConfig, seed: int | None) -> Lora:
    """Freezes the model and adds adapters, on its device: new ones, or the saved ones."""
    parts = {name: (linear, index) for name, linear, index in _projections(model, source)}
    if config.adapter_path:
        rank, scale, stored = _read(config.adapter_path.expanduser())
        names = [name for name in parts if f"base_model.model.{name}.lora_A.weight" in stored]
    else:
        assert config.rank is not None
        rank, scale = config.rank, config.alpha / config.rank
        names = _targets(list(parts), config.target_modules)

    model.requires_grad_(False)
    lora = Lora({}, rank, scale, model.tp)
    generator = None if seed is None else torch.Generator().manual_seed(seed % 2**63)
    for name in names:
        linear, index = parts[name]
        linear.adapters = linear.adapters or Adapters()
        adapter = _new_adapter(linear, index, rank, scale, generator)
        adapter.to(linear.weight.device, model.placement.dtype)
        linear.adapters[str(index.start)] = lora.adapters[name] = adapter
    if config.adapter_path:
        lora.load(config.adapter_path.expanduser(), source.name)
    return lora


def _new_adapter(
    linear: Linear, parts: slice, rank: int, scale: float, generator: torch.Generator | None
) -> LowRank:
    """The matrix on the projection's cut side is cut with it, and every rank has the other."""
    cuts = linear.cuts.get("weight", ())[parts]
    cut = cuts[0] if cuts else None
    in_size = cut.whole if cut and cut.dim else linear.weight.shape[1]
    # Drawn whole, so that it starts the same however the model is cut.
    down = torch.empty(rank, in_size).uniform_(-(in_size**-0.5), in_size**-0.5, generator=generator)
    adapter = LowRank(in_size, linear.out_sizes[parts], rank, scale)
    if cut:
        shrink(adapter, "down", cut if cut.dim else linear.tp.everywhere(rank))
        shrink(adapter, "up", *([linear.tp.everywhere(len(adapter.up))] if cut.dim else cuts))
    adapter.down.data.copy_(cut.of(down) if cut and cut.dim else down)
    return adapter


def base_of(adapter_folder: Path) -> str:
    if not (base := _settings(adapter_folder).get("base_model_name_or_path")):
        raise ArenoError(f"{adapter_folder} does not name its base model. Give it with --ckpt.")
    return str(base)


def find_model(name: str) -> tuple[str, Path | None]:
    """The model and adapter that `name` stands for: a model, a LoRA adapter or a whole run."""
    folder = Path(name).expanduser()
    if (folder / "final").is_dir():
        name = str(folder := folder / "final")
    is_adapter = (folder / ADAPTER_FILE).is_file() and not (folder / "config.json").is_file()
    return (base_of(folder), folder) if is_adapter else (name, None)


@torch.no_grad()
def export_merged(adapter_folder: Path, folder: Path, base: str | None = None) -> None:
    """Writes the base plus the adapter as a plain checkpoint."""
    if folder.resolve() == adapter_folder.resolve():
        raise ArenoError(f"{folder} is the adapter itself. Write to another folder.")
    source = Source(base or base_of(adapter_folder))
    customise_chat(source, adapter=adapter_folder)
    model = load_model(source)
    lora = attach_lora(model, source, LoraConfig(adapter_path=adapter_folder), seed=0)
    weights = named_views(model, source.adapter)
    for name, adapter in lora.adapters.items():
        weights[f"{name}.weight"].addmm_(adapter.up, adapter.down, alpha=lora.scale)
    export_model(model, source, folder)


def _projections(model: Decoder, source: Source) -> Iterator[tuple[str, Linear, slice]]:
    """Each with the fused parts of our `Linear` that it is."""
    for path, module in model.layers.named_modules(prefix="layers"):
        if isinstance(module, Linear):
            names = [checkpoint_name(source.adapter, path, i) for i in range(len(module.out_sizes))]
            for name in dict.fromkeys(names):
                yield name, module, slice(names.index(name), names.index(name) + names.count(name))


def _targets(names: list[str], wanted: tuple[str, ...] | None) -> list[str]:
    known = sorted({name.rpartition(".")[2] for name in names})
    for target in wanted or ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            raise ArenoError(
                f"LoRA cannot target '{target}'.{did_you_mean(target, known)} "
                f"This model has: {', '.join(known)}."
            )
    return [name for name in names if f".{name}".endswith(tuple(f".{t}" for t in wanted or known))]


def _settings(folder: Path) -> dict[str, Any]:
    if not (folder / ADAPTER_FILE).is_file():
        hint = f" Did you mean {folder / 'final'}?" if (folder / "final").is_dir() else ""
        raise ArenoError(f"{folder} is not a LoRA adapter's folder: no {ADAPTER_FILE}.{hint}")
    return read_json(folder / ADAPTER_FILE)


def _read(folder: Path) -> tuple[int, float, list[str]]:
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
