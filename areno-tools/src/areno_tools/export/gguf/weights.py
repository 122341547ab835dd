"""Reads a checkpoint's text model in one layout, whichever it was saved in."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from areno.internal import Source, stored_slices
from areno.plugin import ArenoError
from areno_tools.export.gguf.family import NamedTensors

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_WRAPPED = re.compile(r"^(model\.)?language_model\.(model\.)?")
# Image and audio encoders, the heads for multi-token prediction, and RoPE's cached frequencies.
_NOT_TEXT = re.compile(
    r"^(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector|mtp)\."
    r"|inv_freq$"
)
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")


def text_weights(source: Source, hf: Any, is_tied: bool) -> NamedTensors:
    """Yields the tensors under a causal model's names. `hf` is the text model's config."""
    return _with_head(_with_stacked_experts(_unwrapped(source), hf), source.name, is_tied)


def _unwrapped(source: Source) -> NamedTensors:
    for name, stored in stored_slices(source):
        if not _NOT_TEXT.search(name):
            yield _HEAD if name.endswith(_HEAD) else _WRAPPED.sub("model.", name), stored[...]


def _with_stacked_experts(tensors: NamedTensors, hf: Any) -> NamedTensors:
    """Yields a layer's experts as `gate_proj`, `up_proj` and `down_proj`: [experts, out, in]."""
    waiting: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        if one := _ONE_EXPERT.fullmatch(name):
            experts = waiting[stacked := f"{one[1]}.{one[3]}"]
            experts[int(one[2])] = tensor
            if len(experts) == hf.num_experts:
                yield stacked, torch.stack([experts[index] for index in sorted(experts)])
                del waiting[stacked]
        elif name.endswith(".experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        else:
            yield f"{name}.weight" if name.endswith(".experts.down_proj") else name, tensor
    if waiting:
        raise ArenoError(f"The checkpoint lacks some experts of {min(waiting)}.")


def _with_head(tensors: NamedTensors, model: str, is_tied: bool) -> NamedTensors:
    """Follows `transformers`: where the config says that the head is tied, a stored head is still
    used if it differs from the embeddings, or if they are not stored."""
    ends: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if name in (_EMBEDDINGS, _HEAD):
            ends[name] = tensor
        else:
            yield name, tensor
    if len(ends) < (1 if is_tied else 2):  # llama.cpp would tie a missing head
        missing = _HEAD if _EMBEDDINGS in ends else _EMBEDDINGS
        raise ArenoError(f"{model} lacks {missing}, which its config.json implies.")
    embeddings = ends[_EMBEDDINGS if _EMBEDDINGS in ends else _HEAD]
    yield _EMBEDDINGS, embeddings
    if not (is_tied and torch.equal(ends.get(_HEAD, embeddings), embeddings)):
        yield _HEAD, ends[_HEAD]
