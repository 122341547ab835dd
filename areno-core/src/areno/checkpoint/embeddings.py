"""Finds tokens whose embeddings are missing from a checkpoint, or were never trained."""

from collections.abc import Iterable
from typing import Any

import torch

from areno.checkpoint.source import Source
from areno.checkpoint.stored import stored_slices
from areno.checkpoint.weights import checkpoint_name

# A row is compared with this many stretches of other rows, spread over the vocabulary.
_STRETCHES, _ROWS = 16, 128
# An untrained row lies within this share of the usual distance from zero, the mean or another row.
_NEAR = 0.1


def tokens_without_embedding(source: Source, vocab_size: int) -> dict[int, str]:
    added = source.tokenizer.added_tokens_decoder.items()
    return {token: each.content for token, each in added if token >= vocab_size}


def untrained_tokens(source: Source, tokens: Iterable[int]) -> set[int]:
    """Returns the `tokens` whose rows in the embeddings or the head look as if never trained.

    Pretraining leaves an unused token's row near zero, or pushes all such rows to one place.
    Resizing starts a new row at the mean.
    """
    names = [checkpoint_name(source.adapter, f"{part}.weight") for part in ("embedding", "head")]
    found, tokens = set(), list(tokens)
    for name, stored in stored_slices(source):
        if source.adapter.locate(name).name in names:
            size = stored.get_shape()[0]
            found |= {token for token in tokens if token < size and _is_untrained(stored, token)}
    return found


def _is_untrained(stored: Any, token: int) -> bool:
    size = stored.get_shape()[0]
    starts = range(0, size, max(_ROWS, size // _STRETCHES))
    sample = torch.cat([stored[start : min(size, start + _ROWS)] for start in starts]).float()
    # Reserved tokens lie beside the token, and at the end.
    others = {*range(max(0, token - 8), min(size, token + 8)), *range(max(0, size - 8), size)}
    rows = torch.cat([stored[index : index + 1] for index in (token, *others - {token})]).float()
    mean = sample.mean(0, keepdim=True)
    places = torch.cat([torch.zeros_like(mean), mean, rows[1:]])
    return bool((places - rows[0]).norm(dim=1).min() < _NEAR * (sample - mean).norm(dim=1).median())
