"""Maps a model's parameters to a checkpoint's tensors, and loads them."""

import re
from collections.abc import Callable, Iterator

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from areno.checkpoint.source import Source
from areno.errors import ArenoError
from areno.nn.adapter import ModelAdapter
from areno.nn.decoder import Decoder
from areno.nn.layers import Linear
from areno.nn.lora import LowRank

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


def checkpoint_names(adapter: ModelAdapter, path: str) -> list[str]:
    """What checkpoints call the module at `path`: one name for each part that it fuses."""
    names = adapter.weight_names[_INDEX.sub("{}", path)]
    parts = [names] if isinstance(names, str) else names
    return [part.format(*_INDEX.findall(path)) for part in parts]


def named_views(
    model: nn.Module, adapter: ModelAdapter, of: Callable[[Tensor], Tensor] = Tensor.detach
) -> dict[str, Tensor]:
    """Views of the parameters (or of what `of` makes of each) under the checkpoint's names."""
    views = {}
    for path, module in model.named_modules():
        if isinstance(module, LowRank):
            continue
        for leaf, parameter in module.named_parameters(recurse=False):
            whole = of(parameter)
            parts = whole.split(list(module.out_sizes)) if isinstance(module, Linear) else [whole]
            for name, part in zip(checkpoint_names(adapter, path), parts, strict=True):
                views[f"{name}.{leaf}"] = part
    return views


def _stored_tensors(source: Source) -> Iterator[tuple[str, Tensor]]:
    for path in source.weight_files:
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
                yield from ((name, file.get_tensor(name)) for name in names)
        except (SafetensorError, OSError) as error:
            raise ArenoError(f"Cannot read {path}: {error}. Download it again.") from error


def _tied_head_name(model: Decoder, adapter: ModelAdapter) -> str | None:
    """Some checkpoints store a tied head a second time, under this name. Exports drop it."""
    tied = model.head is None and model.score is None
    return f"{checkpoint_names(adapter, 'head')[0]}.weight" if tied else None


def load_model(source: Source) -> Decoder:
    if source.is_scorer:
        raise ArenoError(f"{source.name} is a reward model, and cannot generate text.")
    return fill_weights(source.skeleton().to_empty(device="cpu"), source)


def fill_weights(model: Decoder, source: Source) -> Decoder:
    empty = named_views(model, source.adapter)
    if model.score is not None and not source.is_scorer:
        # A critic made from a language model starts by predicting 0.
        empty.pop(f"{checkpoint_names(source.adapter, 'score')[0]}.weight").zero_()
    head_name, stored_head = _tied_head_name(model, source.adapter), None
    for name, tensor in _stored_tensors(source):
        if name == head_name:
            stored_head = tensor
        elif (view := empty.pop(name, None)) is not None:
            if view.shape != tensor.shape:
                raise ArenoError(
                    f"{name} in {source.name} has shape {list(tensor.shape)}, but its config.json "
                    f"implies {list(view.shape)}. The two files are of different models."
                )
            view.copy_(tensor)
        else:
            model.unused_tensors[name] = tensor.clone()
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
