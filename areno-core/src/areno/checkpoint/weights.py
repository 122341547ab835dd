"""Maps a model's parameters to a checkpoint's tensors, and loads them."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from areno.checkpoint.source import Source
from areno.errors import ArenoError
from areno.nn.adapter import ModelAdapter
from areno.nn.decoder import Decoder
from areno.nn.lora import LowRank
from areno.nn.sharding import Piece, pieces
from areno.parallel.group import ALONE, Group

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


def checkpoint_names(adapter: ModelAdapter, path: str) -> list[str]:
    """What checkpoints call the module at `path`: one name for each part that it fuses."""
    names = adapter.weight_names[_INDEX.sub("{}", path)]
    parts = [names] if isinstance(names, str) else names
    return [part.format(*_INDEX.findall(path)) for part in parts]


def named_pieces(model: nn.Module, adapter: ModelAdapter) -> dict[str, Piece]:
    """Under the checkpoint's names."""
    return {
        f"{checkpoint_names(adapter, piece.path)[piece.part]}.{piece.leaf}": piece
        for piece in pieces(model)
        if not isinstance(model.get_submodule(piece.path), LowRank)
    }


def named_views(
    model: nn.Module, adapter: ModelAdapter, of: Callable[[Tensor], Tensor] = Tensor.detach
) -> dict[str, Tensor]:
    """Views of the parameters, or of what `of` makes of each."""
    return {
        name: piece.of(of(piece.parameter)) for name, piece in named_pieces(model, adapter).items()
    }


def whole_tensors(named: Mapping[str, Piece], tp: Group) -> dict[str, Tensor]:
    """Every rank of `tp` calls this, and only the first keeps the result."""
    every = ((name, tp.joined(p.of(p.parameter.detach()), p.cut)) for name, p in named.items())
    return {name: tensor for name, tensor in every if not tp.rank}


def read_piece(stored: Any, piece: Piece, mismatch: str) -> Tensor:
    """Reads only this rank's part of a safetensors slice."""
    own, cut = piece.of(piece.parameter), piece.cut
    if (shape := list(stored.get_shape())) != (
        wanted := cut.whole_shape(own) if cut else [*own.shape]
    ):
        raise ArenoError(mismatch.replace("{shape}", str(shape)).replace("{wanted}", str(wanted)))
    if cut is None:
        return stored[:]
    return stored[(*[slice(None)] * cut.dim, slice(cut.start, cut.start + cut.size))]


def _stored_tensors(source: Source) -> Iterator[tuple[str, Any]]:
    for path in source.weight_files:
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
                yield from ((name, file.get_slice(name)) for name in names)
        except (SafetensorError, OSError) as error:
            raise ArenoError(f"Cannot read {path}: {error}. Download it again.") from error


def _tied_head_name(model: Decoder, adapter: ModelAdapter) -> str | None:
    """Some checkpoints store a tied head a second time, under this name. Exports drop it."""
    tied = model.head is None and model.score is None
    return f"{checkpoint_names(adapter, 'head')[0]}.weight" if tied else None


def load_model(source: Source, tp: Group = ALONE) -> Decoder:
    if source.is_scorer:
        raise ArenoError(f"{source.name} is a reward model, and cannot generate text.")
    return fill_weights(source.skeleton(tp).to_empty(device="cpu"), source)


@torch.no_grad()
def fill_weights(model: Decoder, source: Source) -> Decoder:
    empty = named_pieces(model, source.adapter)
    embedding = next(piece for piece in empty.values() if piece.path == "embedding")
    if model.score is not None and not source.is_scorer:
        # A critic made from a language model starts by predicting 0.
        empty.pop(f"{checkpoint_names(source.adapter, 'score')[0]}.weight").parameter.zero_()
    head_name, stored_head = _tied_head_name(model, source.adapter), None
    for name, stored in _stored_tensors(source):
        mismatch = (
            f"{name} in {source.name} has shape {{shape}}, but its config.json implies {{wanted}}. "
            "The two files are of different models."
        )
        if name == head_name:
            stored_head = read_piece(stored, embedding, mismatch)
        elif piece := empty.pop(name, None):
            piece.of(piece.parameter).copy_(read_piece(stored, piece, mismatch))
        elif not model.tp.rank:
            model.unused_tensors[name] = stored[...].clone()
    if empty:
        raise ArenoError(
            f"{source.name} lacks {len(empty)} tensors that its config.json implies, such as "
            f"{next(iter(empty))}."
        )
    if stored_head is not None and not torch.equal(stored_head.float(), model.embedding.weight):
        raise ArenoError(
            f"{source.name} says that its head is tied, but {head_name} differs from the "
            "embeddings. Set tie_word_embeddings to false in its config.json."
        )
    return model
