"""What an adapter trains, and how `peft`'s config and tensor names record that."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from areno.base.errors import ArenoError
from areno.base.records import checkpoint_of
from areno.checkpoint.source import ADAPTER_FILE, Source, in_any_wrapper, read_json
from areno.checkpoint.weights import checkpoint_name

WEIGHTS_FILE = "adapter_model.safetensors"
ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_PREFIX = "base_model.model."
_DOWN = re.compile(r"(.*?)(\.base_layer)?\.lora_(A\.weight|embedding_A)")
_UP = re.compile(r".*\.lora_(B\.weight|embedding_B)")
_WRAPPED = re.compile(r"(\.(token_adapter|base_layer|modules_to_save))+(?=\.(weight|bias)$)")
# These peft settings would change what the adapter computes.
_UNSUPPORTED = (
    *("use_dora", "use_bdlora", "lora_bias", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config"),
)
# Any other value of `init_lora_weights` also changes the base's weights.
_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# Each tensor of the head, the embeddings' tensor that it repeats, and whether it is transposed.
_TWINS = (
    ("weight", "weight", False),
    ("lora_A.weight", "lora_embedding_B", True),
    ("lora_B.weight", "lora_embedding_A", True),
)


class Rank(NamedTuple):
    size: int
    scale: float


@dataclass
class AdapterPlan:
    """A matrix is named without `.weight`. `copied` and `replaced` name whole tensors."""

    ranks: dict[str, Rank] = field(default_factory=dict)
    tokens: dict[str, list[int]] = field(default_factory=dict)  # whose rows are trained
    copied: list[str] = field(default_factory=list)  # trained in full
    replaced: list[str] = field(default_factory=list)  # frozen, and not as the base stores them
    redundant: list[str] = field(default_factory=list)  # keys in a file that change nothing
    is_tied: bool = False  # what is trained of the embeddings serves the head too

    def settings(self, parameters: Mapping[str, str]) -> dict[str, Any]:
        """Returns `peft`'s settings. `parameters` maps each matrix that is no module of its own in
        `transformers` to its name there."""
        ((usual, _),) = Counter(self.ranks.values()).most_common(1)
        named = {parameters.get(name, name): rank for name, rank in self.ranks.items()}
        unusual = {re.escape(name): rank for name, rank in named.items() if rank != usual}
        optional = {
            "target_parameters": sorted(parameters.values()),
            "rank_pattern": {name: rank.size for name, rank in unusual.items()},
            "alpha_pattern": {name: rank.scale * rank.size for name, rank in unusual.items()},
            "modules_to_save": sorted({name.rpartition(".")[0] for name in self.copied}),
            "trainable_token_indices": self.tokens,
            "ensure_weight_tying": self.is_tied,
        }
        return {
            "peft_type": "LORA",
            "r": usual.size,
            "lora_alpha": usual.scale * usual.size,
            "target_modules": sorted(self.ranks.keys() - parameters.keys()),
        } | {key: value for key, value in optional.items() if value}


def key_of(name: str) -> str:
    return _PREFIX + name


def name_of(key: str) -> str:
    """Returns the name of a whole tensor, whichever of `peft`'s layers wrapped its module."""
    return _WRAPPED.sub("", key.removeprefix(_PREFIX))


def is_under(name: str, modules: Collection[str]) -> bool:
    return any(f".{module}." in f".{name}." for module in modules)


def read_settings(folder: Path) -> dict[str, Any]:
    if not (folder / ADAPTER_FILE).is_file():
        hint = f" Did you mean {inner}?" if (inner := checkpoint_of(folder)) != folder else ""
        raise ArenoError(f"{folder} is not a LoRA adapter's folder: no {ADAPTER_FILE}.{hint}")
    return read_json(folder / ADAPTER_FILE)


def base_of(adapter_folder: Path) -> str:
    settings = read_settings(adapter_folder)
    if not (base := settings.get("base_model_name_or_path")):
        raise ArenoError(f"{adapter_folder} does not name its base model. Give it with --ckpt.")
    is_pinned = settings.get("revision") and not Path(base).exists()
    return f"{base}@{settings['revision']}" if is_pinned else str(base)


def stored_shapes(folder: Path) -> dict[str, list[int]]:
    try:
        with safe_open(folder / WEIGHTS_FILE, "pt") as file:
            keys = file.keys()
            return {key: file.get_slice(key).get_shape() for key in keys}
    except (SafetensorError, OSError) as error:
        raise ArenoError(f"Cannot read {folder / WEIGHTS_FILE}: {error}") from error


def adapter_shapes(folder: Path) -> dict[str, list[int]]:
    """Returns the shapes by the names that the tensors have without `peft`'s wrappers."""
    return {name_of(key): shape for key, shape in stored_shapes(folder).items()}


def read_plan(folder: Path) -> AdapterPlan:
    settings = _supported_settings(folder)
    plan = AdapterPlan(is_tied=bool(settings.get("ensure_weight_tying")))
    keys = [key.removeprefix(_PREFIX) for key in stored_shapes(folder)]
    for key in keys:
        if found := _DOWN.fullmatch(key):
            name = found[1]
            if name.endswith(".experts"):
                name += _expert_matrix(name, bool(found[2]), keys, settings)
            plan.ranks[name] = _rank_of(name, settings)
        elif key.endswith(ROWS_SUFFIX):
            name = key.removesuffix(ROWS_SUFFIX)
            if tokens := _tokens_of(name, settings):
                plan.tokens[name] = tokens
            else:  # a tied head repeats the embeddings' rows
                plan.redundant.append(key_of(key))
        elif ".original_module." in key:
            plan.redundant.append(key_of(key))
        elif not _UP.fullmatch(key):
            is_copied = is_under(key, settings.get("modules_to_save") or ())
            (plan.copied if is_copied else plan.replaced).append(name_of(key))
    return plan


def head_repeats_embeddings(folder: Path, source: Source) -> bool:
    """Returns whether each tensor that the adapter has for both of them is the same in both.

    `ensure_weight_tying` does not guarantee it: `peft` ties two LoRA layers only by sharing their
    memory, so they train apart once the model is cast or moved to another device.
    """
    head, embedding = (
        in_any_wrapper(checkpoint_name(source.adapter, path)) for path in ("head", "embedding")
    )
    with safe_open(folder / WEIGHTS_FILE, "pt") as file:
        stored = file.keys()
        keys = {in_any_wrapper(name_of(key)): key for key in stored}
        for own, twin, is_transposed in _TWINS:
            if f"{head}.{own}" in keys and f"{embedding}.{twin}" in keys:
                values = file.get_tensor(keys[f"{embedding}.{twin}"])
                expected = values.T if is_transposed else values
                if not torch.equal(file.get_tensor(keys[f"{head}.{own}"]), expected):
                    return False
    return True


def refuse_changed_base(folder: Path) -> None:
    settings = read_settings(folder)
    keeps_base = str(settings.get("init_lora_weights", True)).lower() in _KEEP_THE_BASE
    if not keeps_base or settings.get("kasa_config"):
        key = "kasa_config" if keeps_base else "init_lora_weights"
        raise ArenoError(f"{folder} has changed its base (see its {key}). Merge it with peft.")


def _supported_settings(folder: Path) -> dict[str, Any]:
    refuse_changed_base(folder)
    settings = read_settings(folder)
    used = [key for key in _UNSUPPORTED if settings.get(key)]
    if settings.get("peft_type") != "LORA":
        used.append("peft_type")
    if used:
        raise ArenoError(f"{folder} is not plain LoRA (see its {used[0]}). Merge it with peft.")
    return settings


def _expert_matrix(
    module: str, is_inner: bool, keys: Collection[str], settings: Mapping[str, Any]
) -> str:
    """`peft` wraps the experts once for each matrix, and its keys only say which is inside."""
    targets = settings.get("target_parameters") or ()
    first = (each for each in (".gate_up_proj", ".up_proj") if is_under(module + each, targets))
    is_outer = not is_inner and f"{module}.base_layer.lora_A.weight" in keys
    return ".down_proj" if is_outer else next(first, ".down_proj")


def _rank_of(name: str, settings: Mapping[str, Any]) -> Rank:
    def setting(patterns: str, default: str) -> Any:
        for pattern, value in (settings.get(patterns) or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", n) for n in (name, f"{name}.weight")):
                return value
        return settings.get(default, 8)

    size, alpha = setting("rank_pattern", "r"), setting("alpha_pattern", "lora_alpha")
    return Rank(size, alpha / (math.sqrt(size) if settings.get("use_rslora") else size))


def _tokens_of(name: str, settings: Mapping[str, Any]) -> list[int]:
    listed = settings.get("trainable_token_indices") or []
    if isinstance(listed, dict):
        return next((ids for module, ids in listed.items() if is_under(name, [module])), [])
    return listed
