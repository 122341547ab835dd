"""This module builds the model that a checkpoint describes, with its weights or without."""

import json

import torch

from areno.base.device import ON_HOST, Placement
from areno.base.errors import ArenoError
from areno.checkpoint.source import Source
from areno.checkpoint.weights import fill_weights
from areno.distributed.group import ALONE, Group
from areno.nn.decoder import Decoder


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


def load_model(source: Source, tp: Group = ALONE, placement: Placement = ON_HOST) -> Decoder:
    if source.is_scorer:
        raise ArenoError(f"{source.name} is a reward model, and cannot generate text.")
    return fill_weights(build_skeleton(source, tp, placement).allocate(), source)
