"""Exports from stored files: a copy of a model or adapter, or an adapter merged into its base."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from areno.base.config import LoraConfig
from areno.base.errors import ArenoError
from areno.checkpoint.build import load_model
from areno.checkpoint.chat import customise_chat, stop_at_end_of_turn
from areno.checkpoint.export import check_target, export_model
from areno.checkpoint.formats import WeightFormat, chosen_format
from areno.checkpoint.model_files import is_inside, side_paths
from areno.checkpoint.source import ADAPTER_FILE, INDEX_FILE, STAMP_FILE, Source, read_json
from areno.checkpoint.weights import checkpoint_name, named_views
from areno.hardware.device import HOST, Placement
from areno.lora.adopt import adopt_adapter, score_count
from areno.lora.attach import attach_lora
from areno.lora.peft import Lora
from areno.lora.plan import WEIGHTS_FILE, base_of
from areno.nn.adapter import Place
from areno.nn.lora import TiedLowRank, active


def export_copy(
    original: Source | Path, to: Path, dtype: torch.dtype | None, warn: Callable[[str], None]
) -> None:
    """Copies a model, or the adapter in a folder, without training state or unrelated files.
    Only a model can be converted to another `dtype`."""
    if isinstance(original, Path):
        folder, stamp = original, [*original.glob(STAMP_FILE)]
        needed = [folder / ADAPTER_FILE, folder / WEIGHTS_FILE]
    elif dtype:
        export_model(load_model(original, placement=Placement(HOST, dtype)), original, to)
        return
    else:
        folder, stamp = original.folder, []
        needed = [folder / "config.json", *original.weight_files]
        needed += [] if (folder / "model.safetensors").is_file() else [folder / INDEX_FILE]
    for path in dict.fromkeys((*needed, *side_paths(folder), *stamp)):
        if is_inside(path, folder):
            (copy := to / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        elif path in needed:
            raise ArenoError(f"{path} leads out of its folder. Export a copy made with `cp -rL`.")
        else:
            warn(f"{path} links out of its folder, and is left out.")


@torch.no_grad()
def export_merged(
    adapter_folder: Path,
    folder: Path,
    base: str | None = None,
    quantize: str | None = None,
    dtype: torch.dtype = torch.float32,
) -> tuple[str, list[str]]:
    """Writes the base plus the adapter as a plain checkpoint. Returns a description of the base
    weights that were used, and the names of the files written."""
    if folder.resolve() == adapter_folder.resolve():
        raise ArenoError(f"{folder} is the adapter itself. Write to another folder.")
    source = Source(base or base_of(adapter_folder))
    check_target(folder, source, is_merge=True)
    adopt_adapter(source, adapter_folder)
    customise_chat(source, adapter=adapter_folder)
    if source.has_tokenizer:
        stop_at_end_of_turn(source)
    if score_count(adapter_folder):
        source.make_scorer()
    kept_in = chosen_format(source, quantize)
    kept_in = kept_in if isinstance(kept_in, WeightFormat) else None
    placement = Placement(HOST, dtype, quantize=quantize if kept_in else "none")
    model = load_model(
        source, placement=placement, is_frozen=bool(kept_in), as_scorer=source.is_scorer
    )
    if kept_in:
        kept_in.dequantize(model)
    _merge(attach_lora(model, source, LoraConfig(adapter_path=adapter_folder), seed=0))
    export_model(model, source, folder, is_merge=True)
    if kept_in and kept_in.settings:
        used = f"the {kept_in.name} weights of {source.name}, dequantized"
    elif kept_in:
        used = f"{source.name}, quantized to {kept_in.name} and dequantized (see --quantize)"
    else:
        used = f"the unquantized weights of {source.name}"
        if source.quantize:
            used += f", and not the {source.quantize} ones that it was trained on"
    return used, read_json(folder / STAMP_FILE)["files"]


def _merge(lora: Lora) -> None:
    model, source = lora.model, lora.source
    head = checkpoint_name(source.adapter, "head.weight")
    was_tied = all(place.name != head for place, _ in model.places.values())
    if model.adapters and not model.score:
        model.untie_head()
    if model.head and model.head.weight is model.embedding.weight:
        model.head.weight = nn.Parameter(model.head.weight.clone())
    weights = named_views(model, source.adapter)
    for name, adapter in lora.adapters.items():
        weight = weights.get(f"{name}.weight", weights.get(name))
        assert weight is not None
        weight = weight.T if adapter is active(model.adapters, "embedding") else weight
        weight.copy_(adapter.added_to(weight))
    for key, weight in (("embedding", model.embedding.weight), ("head", model.head_weight)):
        if (rows := active(model.adapters, key)) in lora.token_rows.values():
            weight.copy_(rows.added_to(weight))
    on_embeddings, on_head = (active(model.adapters, key) for key in ("embedding", "head"))
    if isinstance(on_head, TiedLowRank) and on_head.scale == on_embeddings.scale:
        model.head_weight.copy_(model.embedding.weight)  # the two sums may differ in rounding
    if was_tied and model.head and not torch.equal(model.head.weight, model.embedding.weight):
        model.places[head] = Place(head), [*model.head.weight.shape]
        for part in (source.config, source.config.get("text_config") or {}):
            part["tie_word_embeddings"] = False
