"""This module adds a LoRA adapter into its base model's weights."""

from pathlib import Path

import torch

from areno.base.config import LoraConfig
from areno.base.errors import ArenoError
from areno.checkpoint.build import load_model
from areno.checkpoint.chat import customise_chat, stop_at_end_of_turn
from areno.checkpoint.export import check_target, export_model
from areno.checkpoint.lora import attach_lora
from areno.checkpoint.peft import base_of
from areno.checkpoint.source import Source
from areno.checkpoint.weights import named_views


@torch.no_grad()
def export_merged(adapter_folder: Path, folder: Path, base: str | None = None) -> None:
    """Writes the base plus the adapter as a plain checkpoint."""
    if folder.resolve() == adapter_folder.resolve():
        raise ArenoError(f"{folder} is the adapter itself. Write to another folder.")
    source = Source(base or base_of(adapter_folder))
    check_target(folder, source, is_merge=True)
    customise_chat(source, adapter=adapter_folder)
    if source.has_tokenizer:
        stop_at_end_of_turn(source)
    model = load_model(source)
    lora = attach_lora(model, source, LoraConfig(adapter_path=adapter_folder), seed=0)
    weights = named_views(model, source.adapter)
    for name, adapter in lora.adapters.items():
        weights[f"{name}.weight"].addmm_(adapter.up, adapter.down, alpha=lora.scale)
    export_model(model, source, folder, is_merge=True)
