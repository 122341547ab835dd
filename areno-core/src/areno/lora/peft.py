"""Loads and saves an adapter's tensors in `peft`'s format."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from areno.base.errors import ArenoError
from areno.checkpoint.export import is_writer, refuse_non_finite, saving, write_json
from areno.checkpoint.source import ADAPTER_FILE, STAMP_FILE, Source, in_any_wrapper, read_json
from areno.checkpoint.stored import TensorSlice
from areno.checkpoint.weights import checkpoint_name, named_shards, read_into, whole_tensor
from areno.lora.plan import (
    ROWS_SUFFIX,
    WEIGHTS_FILE,
    AdapterPlan,
    head_repeats_embeddings,
    key_of,
    name_of,
    read_plan,
)
from areno.nn.adapter import Place
from areno.nn.lora import LowRank, TiedLowRank, TokenRows
from areno.nn.model import Model
from areno.nn.sharding import ParameterShard, parameter_shards


@dataclass(frozen=True)
class Lora:
    """A model's adapters, keyed by the checkpoint's name of each matrix."""

    model: Model
    source: Source
    plan: AdapterPlan
    adapters: dict[str, LowRank] = field(default_factory=dict)
    token_rows: dict[str, TokenRows] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)  # see `AdapterPlan.settings`

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        if self.plan.is_tied and not head_repeats_embeddings(folder, self.source):
            raise ArenoError(
                f"This adapter's head is tied to its embeddings, but in {folder} the two have "
                f"trained apart. Start a new run with --lora-adapter-path {folder}."
            )
        own = {in_any_wrapper(name_of(key)): shards for key, shards in self._shards()}
        head, swaps = in_any_wrapper(self._name("head")), self.source.adapter.peft_swaps_experts
        with safe_open(folder / WEIGHTS_FILE, "pt") as file:
            keys = sorted({*file.keys()} - {*read_plan(folder).redundant})
            stored = {in_any_wrapper(name_of(key)): key for key in keys}
            for name in stored.keys() - own.keys():
                is_repeat = self.model.head is None and name == f"{head}.weight"
                if is_repeat or (self.model.score is not None and name.startswith(f"{head}.")):
                    del stored[name]
            if self.model.score and (score := self._name("score.weight")) not in stored:
                own.pop(score, None)  # a language model's adapter leaves it as it is
            for name in sorted({*own, *stored}):
                key = stored.get(name, name)
                is_in_both = name in own and name in stored
                if not (is_in_both and _read(own[name], file.get_slice(key), key, swaps)):
                    raise ArenoError(
                        f"The adapter {folder} does not fit {self.source.name}, at {key}. It must "
                        "be made for this model, and leave any vision tower alone."
                    )

    def save(self, folder: Path) -> None:
        tensors = {key: whole_tensor(own, self.model.tp).cpu() for key, own in self._shards()}
        if not is_writer(self.model):
            return
        refuse_non_finite(tensors.values())
        for key, tensor in tensors.items():
            is_stacked = tensor.ndim == 3 and ".lora_" in key
            tensor = tensor.mT if is_stacked and self.source.adapter.peft_swaps_experts else tensor
            tensors[key] = _side_by_side(tensor, key) if is_stacked else tensor.clone()
        settings = self.plan.settings(self.parameters)
        settings["task_type"] = "SEQ_CLS" if self.model.score else "CAUSAL_LM"
        base = self.source.location
        base, _, revision = (base, "", "") if Path(base).exists() else base.partition("@")
        settings |= {"base_model_name_or_path": base} | ({"revision": revision} if revision else {})
        with saving(folder, self.source) as stage:
            (stage / "config.json").unlink()  # with it, the folder would pass for a whole model
            save_file(tensors, stage / WEIGHTS_FILE, {"format": "pt"})
            write_json(stage / ADAPTER_FILE, settings)
            if (kept_in := self.model.weight_format) and not kept_in.settings:
                stamp = read_json(stage / STAMP_FILE) | {"quantize": kept_in.name}
                write_json(stage / STAMP_FILE, stamp)

    def _name(self, path: str) -> str:
        return checkpoint_name(self.source.adapter, path)

    def _shards(self) -> Iterator[tuple[str, list[ParameterShard]]]:
        for name, adapter in self.adapters.items():
            is_swapped = self.source.adapter.peft_swaps_experts and adapter.down.ndim == 3
            for leaf, letter in zip(("down", "up"), "BA" if is_swapped else "AB", strict=True):
                own = [shard for shard in parameter_shards(adapter) if shard.leaf == leaf]
                if isinstance(adapter, TiedLowRank):  # `peft` stores both sides of a tie
                    matrix = getattr(adapter, leaf)
                    own = [ParameterShard("", leaf, 0, matrix, slice(0, len(matrix)), None)]
                yield key_of(self._low_rank_key(name, letter)), own
        for name, rows in self.token_rows.items():
            yield key_of(name + ROWS_SUFFIX), [*parameter_shards(rows)]
        named = named_shards(self.model, self.source.adapter)
        if self.model.head is None:
            named[self._name("head.weight")] = named[self._name("embedding.weight")]
        for name in (*self.plan.copied, *self.plan.replaced):
            module, _, leaf = name.rpartition(".")
            if module in self.token_rows:
                module += ".token_adapter.base_layer"
            elif module in self.adapters:
                module += ".base_layer"
            yield key_of(f"{module}.{leaf}"), named[name]

    def _low_rank_key(self, name: str, letter: str) -> str:
        if name == self._name("embedding"):
            return f"{name}.lora_embedding_{letter}"
        if self.adapters[name].down.ndim == 3:
            name, _, matrix = name.rpartition(".")
            if matrix != "down_proj" and f"{name}.down_proj" in self.adapters:
                name += ".base_layer"
        return f"{name}.lora_{letter}.weight"


def _side_by_side(experts: Tensor, key: str) -> Tensor:
    """`peft` stores the experts' A as [experts * rank, in], and B as [out, rank * experts]."""
    flat = experts.flatten(0, 1) if ".lora_A" in key else experts.permute(1, 2, 0).flatten(1)
    return flat.contiguous()


def _read(shards: list[ParameterShard], stored: Any, key: str, is_swapped: bool) -> bool:
    if ".lora_" in key and (own := shards[0].parameter).ndim == 3:
        flat, is_down = stored[...], ".lora_A" in key
        rank = own.shape[1 if is_down != is_swapped else 2]
        if flat.ndim != 2 or flat.shape[not is_down] % rank:
            return False
        stacked = flat.unflatten(0, (-1, rank)) if is_down else flat.unflatten(1, (rank, -1))
        stacked = stacked if is_down else stacked.permute(2, 0, 1)
        stored = TensorSlice(stacked.mT if is_swapped else stacked)
    return bool(read_into(shards, stored, Place(key)))
