"""This module builds the model that a checkpoint describes, with its weights or without."""

import json

import torch

from areno.base.device import HOST, ON_HOST, Placement
from areno.base.errors import ArenoError
from areno.checkpoint.source import Source
from areno.checkpoint.weights import exact_in_bf16, fill_weights
from areno.distributed.group import ALONE, Group
from areno.nn.decoder import Decoder
from areno.nn.storage import lay_out


def build_skeleton(source: Source, tp: Group = ALONE, placement: Placement = ON_HOST) -> Decoder:
    """Builds the model on the meta device, where it has all its shapes but takes no memory."""
    adapter = source.adapter
    if source.config.get("quantization_config"):
        raise ArenoError(f"{source.name} is quantized. Use the unquantized checkpoint.")
    try:
        with torch.device("meta"):
            model = adapter.build(json.loads(json.dumps(source.config)))
    except Exception as error:
        raise ArenoError(f"Cannot use the config.json of {source.name}: {error}") from error
    if tp.size > 1:
        try:
            model.split(tp)
        except ArenoError as error:
            raise ArenoError(f"{source.name}: {error}") from error
    return model.place(placement)


def load_weights(model: Decoder, source: Source, is_frozen: bool = False) -> Decoder:
    """Reads the weights of a skeleton straight into the memory that they will stay in.

    On a CPU, the matrices of a frozen model are stored in bf16 wherever that loses no bit.
    """
    model.allocate()
    if (placement := model.placement).device == HOST:
        can_narrow = is_frozen and placement.widens and placement.dtype == torch.float32
        narrow = exact_in_bf16(model, source) if can_narrow else set()
        lay_out(model, narrow - {model.score.weight} if model.score else narrow)  # it may train
    return fill_weights(model, source)


def load_model(
    source: Source, tp: Group = ALONE, placement: Placement = ON_HOST, is_frozen: bool = False
) -> Decoder:
    if source.is_scorer:
        raise ArenoError(f"{source.name} is a reward model, and cannot generate text.")
    return load_weights(build_skeleton(source, tp, placement), source, is_frozen)
