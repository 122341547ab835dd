"""Finds whether a saved adapter's head repeats its embeddings, as `ensure_weight_tying` asks."""

from pathlib import Path

import torch
from safetensors import safe_open

from areno.checkpoint.source import Source, in_any_wrapper
from areno.checkpoint.weights import checkpoint_name
from areno.lora.plan import WEIGHTS_FILE, name_of

# Each tensor of the head, the embeddings' tensor that it repeats, and whether it is transposed.
_TWINS = (
    ("weight", "weight", False),
    ("lora_A.weight", "lora_embedding_B", True),
    ("lora_B.weight", "lora_embedding_A", True),
)


def head_repeats_embeddings(folder: Path, source: Source) -> bool:
    """Returns whether each tensor that the adapter has for both of them is the same in both.

    The setting alone does not say. `peft` ties two LoRA layers only by sharing their memory, so
    they train apart once the model is cast or moved to another device.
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
