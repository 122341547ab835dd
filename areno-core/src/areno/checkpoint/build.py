"""Builds the model that a checkpoint describes, with or without its weights."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from areno.base.errors import ArenoError
from areno.checkpoint.formats import chosen_format
from areno.checkpoint.source import Source
from areno.checkpoint.stored import QuantizedSlice, stored_slices
from areno.checkpoint.weights import exact_in_bf16, fill_weights, named_shards
from areno.distributed.group import ALONE, Group, Mesh
from areno.distributed.launcher import parallel_part
from areno.hardware.device import ON_HOST, Placement
from areno.hardware.memory import trim_heap
from areno.nn.model import Model
from areno.nn.storage import lay_out, mark_rounding, matrices_of, shardable_matrices


@contextmanager
def errors_about(source: Source) -> Iterator[None]:
    try:
        yield
    except ArenoError as error:
        raise ArenoError(f"{source.name}: {error}") from error


def build_skeleton(source: Source, tp: Group = ALONE, placement: Placement = ON_HOST) -> Model:
    """Builds the model on the meta device, where it has all its shapes but takes no memory."""
    adapter = source.adapter
    chosen_format(source, placement.quantize)  # it refuses a format that cannot be read
    try:
        with torch.device("meta"):
            model = adapter.build(source.config_copy())
    except Exception as error:
        raise ArenoError(f"Cannot use the config.json of {source.name}: {error}") from error
    if tp.size > 1:
        with errors_about(source):
            model.split(tp)
    return model.place(placement)


def quantize_skeleton(model: Model, source: Source) -> Model:
    """Gives a frozen model quantized matrices, if its checkpoint or placement asks for them. A
    matrix stays unquantized if a quantized checkpoint stores any part of it unquantized."""
    if not (weight_format := chosen_format(source, model.placement.quantize)):
        return model
    whole: set[Tensor] = set()
    if weight_format.settings:
        named = named_shards(model, source.adapter)
        plain = (name for name, each in stored_slices(source) if type(each) is not QuantizedSlice)
        places = map(source.adapter.locate, plain)
        whole = {shard.parameter for place in places for shard in named.get(place.name, ())}
    weight_format.prepare(model, whole)
    model.weight_format = weight_format
    return model


def load_weights(
    model: Model, source: Source, is_frozen: bool = False, mesh: Mesh | None = None
) -> Model:
    """Reads the weights of a skeleton straight into the memory that they will stay in.

    A frozen model may be quantized. On a CPU, its other matrices are stored in bf16 wherever that
    loses no bit. If `mesh` shards the weights, a rank reads only its own rows.
    """
    if is_frozen:
        quantize_skeleton(model, source)
    if mesh and mesh.fsdp:
        for matrix in _narrow(model, source, is_frozen) & {*matrices_of(model)}:
            matrix.data = matrix.data.bfloat16()
        units = shardable_matrices(model)
        model.weight_sharding = parallel_part("fsdp")(model, units, mesh, trains=not is_frozen)
    elif not model.allocate().placement.on_gpu:
        lay_out(model, _narrow(model, source, is_frozen))
    if not model.placement.on_gpu:
        mark_rounding(model)
    with (
        model.weight_format.loading(model, source) if model.weight_format else nullcontext(),
        (mesh.process_group if mesh and mesh.fsdp else model.tp).sync_errors(),
    ):
        fill_weights(model, source)
    with errors_about(source):
        model.verify()
    trim_heap()
    return model


def _narrow(model: Model, source: Source, is_frozen: bool) -> set[Tensor]:
    if not (is_frozen and model.placement.widens and model.placement.dtype == torch.float32):
        return set()
    return exact_in_bf16(model, source) - ({model.score.weight} if model.score else set())


def load_model(
    source: Source,
    tp: Group = ALONE,
    placement: Placement = ON_HOST,
    is_frozen: bool = False,
    mesh: Mesh | None = None,
    as_scorer: bool = False,
) -> Model:
    if source.is_scorer and not as_scorer:
        raise ArenoError(f"{source.name} is a reward model, and cannot generate text.")
    model = build_skeleton(source, tp, placement)
    if as_scorer:
        model.swap_head_for_score()
    return load_weights(model, source, is_frozen, mesh)
