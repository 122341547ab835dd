"""Maps a model's parameters to a checkpoint's tensor names, and loads the weights."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from areno.base.errors import ArenoError
from areno.checkpoint.formats import Quantizer
from areno.checkpoint.source import Source
from areno.checkpoint.stored import QuantizedSlice, TensorSlice, stored_slices
from areno.checkpoint.vocabulary import with_new_rows
from areno.distributed.group import Group
from areno.nn.adapter import ModelAdapter, Place
from areno.nn.lora import Adapter
from areno.nn.model import Model
from areno.nn.sharding import ParameterShard, parameter_shards
from areno.nn.weight_sharding import all_rows, held_rows
from areno.ops.quantized import IntegerMatrix, QuantizedMatrix

_LAYER = re.compile(r"(?<=^layers\.)\d+")

# This rank's shards of each checkpoint tensor, by the tensor's name and in row order.
NamedShards = Mapping[str, Sequence[ParameterShard]]


def checkpoint_name(adapter: ModelAdapter, path: str, part: int = 0) -> str:
    """Returns the checkpoint's name for the module or parameter at `path`, or its fused `part`."""
    key, below = _LAYER.sub("{}", path), ""
    while key not in adapter.weight_names:
        key, dot, last = key.rpartition(".")
        if not dot:
            raise ArenoError(f"{type(adapter).__name__}.weight_names has no entry for {path}.")
        below = f".{last}{below}"
    names = adapter.weight_names[key]
    return (names if isinstance(names, str) else names[part]).format(*_LAYER.findall(path)) + below


def named_shards(model: nn.Module, adapter: ModelAdapter) -> dict[str, list[ParameterShard]]:
    named = defaultdict(list)
    for shard in parameter_shards(model):
        if not isinstance(model.get_submodule(shard.path), Adapter):
            named[checkpoint_name(adapter, f"{shard.path}.{shard.leaf}", shard.part)].append(shard)
    return dict(named)


def named_views(
    model: nn.Module, adapter: ModelAdapter, of: Callable[[Tensor], Tensor] = Tensor.detach
) -> dict[str, Tensor]:
    """Returns views of an unsharded model's parameters, or of `of(parameter)`, by stored name."""
    return {
        name: of(parts[0].parameter)[parts[0].rows.start : parts[-1].rows.stop]
        for name, parts in named_shards(model, adapter).items()
    }


def whole_tensor(parts: Sequence[ParameterShard], tp: Group) -> Tensor:
    """Gathers a whole tensor from its shards. Every rank that has one must call this."""
    joined = [tp.joined(shard.of(all_rows(shard.parameter)), shard.cut) for shard in parts]
    return joined[0] if len(joined) == 1 else torch.cat(joined)


def stored_tensors(
    model: Model, adapter: ModelAdapter, shapes_only: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """Yields the whole model's tensors, laid out as in the checkpoint that it came from. Each is
    gathered only when it is asked for."""
    by_place = defaultdict(list)
    for name, (place, shape) in model.places.items():
        by_place[place.name].append((name, place, shape))
    for own_name, parts in named_shards(model, adapter).items():
        if shapes_only:
            sizes = sum(shard.whole_shape[0] for shard in parts), *parts[0].whole_shape[1:]
            whole = torch.empty(sizes, dtype=parts[0].parameter.dtype, device="meta")
        else:
            for group in (model.tp, model.weight_sharding.group):
                group.objects(None)  # waits for the writer's disk on the host, with no time limit
            whole = whole_tensor(parts, model.tp)
        if not model.places:
            yield own_name, whole
        for name, place, shape in by_place[own_name]:
            tensor = whole if place.index is None else whole[place.index]
            if place.part is not None:
                tensor = tensor[place.part * shape[0] : (place.part + 1) * shape[0]]
            own = tensor.view(shape)
            yield name, own.mT.contiguous() if place.is_transposed else own
    yield from model.unused_tensors.items()


def read_into(parts: Sequence[ParameterShard], stored: Any, place: Place) -> int | None:
    """Reads into `parts` only their share of the safetensors slice `stored`. Returns the number of
    values in the slice, or None if its shape does not fit."""
    shapes = [shard.whole_shape for shard in parts]
    whole, shape = [sum(each[0] for each in shapes), *shapes[0][1:]], stored.get_shape() or [1]
    lead = [] if place.index is None else [place.index]
    box = [1] * len(lead) + shape
    corner = lead + [(place.part or 0) * shape[0]] + [0] * len(shape[1:])
    rows_fit = shape[0] == whole[len(lead)] or (
        place.part is not None and not whole[len(lead)] % shape[0]
    )
    if len(box) != len(whole) or shape[1:] != whole[len(lead) + 1 :] or not rows_fit:
        return None
    first_row = 0
    for shard, shard_shape in zip(parts, shapes, strict=True):
        own, origin = shard.within(*held_rows(shard.parameter))
        origin[0] += first_row
        first_row += shard_shape[0]
        spans = [
            (max(a, b), min(a + m, b + n))
            for a, m, b, n in zip(origin, own.shape, corner, box, strict=True)
        ]
        if all(start < end for start, end in spans):
            here, there = (
                [slice(s - o, e - o) for (s, e), o in zip(spans, at, strict=True)]
                for at in (origin, corner)
            )
            own[tuple(here)].copy_(stored[tuple(there[len(lead) :]) if stored.get_shape() else ...])
    return math.prod(shape)


def exact_in_bf16(model: Model, source: Source) -> set[Tensor]:
    """Returns the parameters that would lose no bit of the checkpoint's values in bf16."""
    named = named_shards(model, source.adapter)
    exact = {shard.parameter for shards in named.values() for shard in shards}
    for name, stored in stored_slices(source):
        own = {shard.parameter for shard in named.get(source.adapter.locate(name).name, ())}
        if stored.get_dtype() != "BF16" and own & exact:
            values = stored[...]
            exact -= set() if torch.equal(values.bfloat16().to(values.dtype), values) else own
    return exact


def _implied_shape(model: Model, shard: ParameterShard) -> list[int]:
    *rows, width = shard.whole_shape
    owner = model.get_submodule(shard.path)
    if isinstance(owner, IntegerMatrix):
        return [*rows, owner.shape[-1]]
    return [*rows, width * 8 // owner.bits if isinstance(owner, QuantizedMatrix) else width]


def _as_kept(
    model: Model, named: NamedShards, place: Place, stored: Any
) -> Iterator[tuple[Place, Any]]:
    """Yields a stored tensor as it is, or its codes and its scales if its matrix is quantized."""
    if place.name in named:
        yield place, stored
        return
    matrix = model.get_submodule(named[f"{place.name}.codes"][0].path)
    assert isinstance(matrix, QuantizedMatrix)
    if isinstance(matrix, IntegerMatrix):
        for leaf, values in matrix.encoded(stored[...]).items():
            yield replace(place, name=f"{place.name}.{leaf}"), TensorSlice(values)
        return
    if isinstance(stored, QuantizedSlice):
        tensor = stored.quantized
    else:
        assert isinstance(model.weight_format, Quantizer)
        # A model is rounded to its dtype first, as it would be if it were not quantized.
        weight = stored[...]
        is_wider = weight.itemsize > matrix.dtype.itemsize
        tensor = model.weight_format.quantize(weight.to(matrix.dtype) if is_wider else weight)
    matrix.table[: len(tensor.table)] = tensor.table
    yield replace(place, name=f"{place.name}.codes"), TensorSlice(matrix.packed(tensor.codes))
    repeats, rest = divmod(tensor.codes.shape[-1] // tensor.scales.shape[-1], matrix.block)
    if rest:
        raise ArenoError(f"{place.name} has blocks that are no multiple of {matrix.block} values.")
    scales = tensor.scales.repeat_interleave(repeats, dim=-1)
    yield replace(place, name=f"{place.name}.scales"), TensorSlice(scales)


def located(
    model: Model, named: NamedShards, place: Place, stored: Any
) -> tuple[Place, Sequence[ParameterShard]]:
    """Returns `place` with the layout that the tensor's shape shows, and its shards."""
    shards = named.get(place.name) or named.get(f"{place.name}.codes") or []
    if place.may_be_transposed and shards:
        place = replace(place, is_transposed=stored.get_shape() != _implied_shape(model, shards[0]))
    return place, shards


def fill_weights(model: Model, source: Source) -> Model:
    adapter, filled = source.adapter, Counter[str]()
    named, model.places = named_shards(model, adapter), {}
    if model.score is not None and (source.has_new_head or not source.is_scorer):
        # A scorer made from a language model starts by predicting 0.
        named.pop(new := checkpoint_name(adapter, "score.weight"))[0].parameter.detach().zero_()
        model.places[new] = Place(new), [*model.score.weight.shape]
    # Some checkpoints store a tied head a second time. Exports drop it.
    is_tied = model.head is None and model.score is None
    tied_name, tied_copy = checkpoint_name(adapter, "head.weight") if is_tied else None, None
    vocabulary = [
        checkpoint_name(adapter, p) for p in ("embedding.weight", "head.weight", "head.bias")
    ]
    for name, stored in stored_slices(source):
        place, shards = located(model, named, adapter.locate(name), stored)
        if place.is_transposed and not isinstance(stored, QuantizedSlice):
            stored = TensorSlice(stored[...].mT)
        if place.name in vocabulary:
            stored = with_new_rows(source, stored)
        if place.name == tied_name:
            held, first = held_rows(model.embedding.weight)
            start = model.vocabulary.start + first
            tied_copy = stored[start : start + len(held)]
        elif shards:
            for own_place, values in _as_kept(model, named, place, stored):
                if (count := read_into(named[own_place.name], values, own_place)) is None:
                    raise ArenoError(
                        f"{name} in {source.name} has shape {stored.get_shape()}, but its "
                        f"config.json implies {_implied_shape(model, named[own_place.name][0])}. "
                        "The two files are of different models."
                    )
                filled[own_place.name] += count
            model.places[name] = place, stored.get_shape()
        elif not (model.tp.rank or (model.score is not None and place.name in vocabulary)):
            model.unused_tensors[name] = stored[...].clone()
    sizes = {name: sum(math.prod(p.whole_shape) for p in parts) for name, parts in named.items()}
    if empty := [name for name, size in sizes.items() if filled[name] != size]:
        raise ArenoError(
            f"{source.name} lacks {len(empty)} tensors that its config.json implies, such as "
            f"{empty[0].removesuffix('.codes')}."
        )
    embeddings = held_rows(model.embedding.weight)[0]
    if tied_copy is not None and not torch.equal(tied_copy.to(embeddings), embeddings):
        raise ArenoError(
            f"{source.name} says that its head is tied, but {tied_name} differs from the "
            "embeddings. Set tie_word_embeddings to false in its config.json."
        )
    return model
