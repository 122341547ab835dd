"""The activation cache: a rollout's matmul outputs, which the update reuses.

With batch-invariant kernels, a token's matmul outputs depend only on the weights and on its prefix.
Norms, attention and everything else between the matmuls are cheap, and training runs them as usual.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor, nn

from areno import ops
from areno.batch.forest import Products
from areno.batch.tokens import without_route
from areno.hardware.device import HOST, large_block
from areno.nn.model import Model
from areno.nn.storage import product_dtype, projections_of
from areno.ops import dispatch

# A token that is not cached has this row, which anything may overwrite.
NOWHERE = 0
_KEY_BYTES = 128
_LOG = logging.getLogger("areno")


def is_exact(model: Model) -> bool:
    """Returns whether `model` gives a token the same bits in any batch."""
    kernels = dispatch.kernels_for(model.placement.device.type)
    if model.tp.size > 1 or not kernels.is_batch_invariant:
        return False
    return all(_is_invariant(module) for layer in model.layers for module in layer.modules())


def _is_invariant(module: nn.Module) -> bool:
    """A module that leaves its sums to the kernels, and projects one row for each token, says so
    with `is_batch_invariant`. A subclass does not inherit that. torch's containers need not."""
    declared = vars(type(module)) | vars(module)
    is_container = type(module) in (nn.Module, nn.ModuleList, nn.ModuleDict, nn.Identity)
    return declared.get("is_batch_invariant", is_container)


def prefix_key(key_before: int, token: int) -> int:
    """Returns the key of a prefix, from its last token and the key of the rest, or 0 for none."""
    return hash((key_before, without_route(token)))


def _row_bytes(model: Model, weight: Tensor) -> int:
    return len(weight) * product_dtype(model, weight).itemsize


def cached_bytes_per_token(model: Model) -> int:
    return _KEY_BYTES + sum(_row_bytes(model, layer.weight) for layer in projections_of(model))


def _new_store(model: Model, weight: Tensor, rows: int) -> Tensor:
    block = large_block(rows * _row_bytes(model, weight), HOST)
    return block.view(product_dtype(model, weight)).view(rows, len(weight))


class ActivationCache:
    """Has a row for each of the first `capacity` tokens of one weight version."""

    def __init__(self, model: Model, capacity: int = 0) -> None:
        self._model = model
        self.resize(capacity)

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        self._rows: dict[int, int] = {}
        self._released: list[int] = []
        self.layout = object()  # a recorded step that writes to the stores is valid for one layout
        # This holds each projection's outputs [rows, out]. A row takes memory once it is written.
        self._stores: dict[nn.Module, Tensor] = {
            projection: _new_store(self._model, projection.weight, capacity + 1)
            for projection in (projections_of(self._model) if capacity else ())
        }

    def clear(self) -> None:
        """Forgets every token, as the weights have changed. The memory serves the next rollout."""
        self._rows.clear()
        self._released.clear()

    def claim(self, key: int) -> int:
        """Returns the row for a prefix's last token, or NOWHERE if it has one or none is free."""
        if key in self._rows or len(self._rows) == self.capacity:
            return NOWHERE
        self._rows[key] = self._released.pop() if self._released else len(self._rows) + 1
        return self._rows[key]

    def release(self, key: int) -> None:
        if key in self._rows:
            self._released.append(self._rows.pop(key))

    def rows_of(self, tokens: Sequence[int]) -> list[int]:
        _, *keys = accumulate(tokens, prefix_key, initial=0)
        return [self._rows.get(key, NOWHERE) for key in keys]

    def writer(self, rows: Tensor) -> Products | None:
        """Returns a matmul that also writes its outputs to `rows` [tokens]."""
        if not self.capacity:
            return None
        stores = self._stores

        def matmul(layer: nn.Module, x: Tensor, weight: Tensor) -> Tensor:
            y = ops.linear(x, weight)
            if layer in stores:
                ops.write_cache(stores[layer], rows, y)
            return y

        return matmul

    @contextmanager
    def checker(self, rows: Tensor) -> Iterator[Products]:
        """Yields a matmul that compares its outputs with those cached in `rows` [tokens]. If
        any bit differs, a layer is not batch-invariant, and the cache is turned off."""
        stores, is_cached, matches = self._stores, rows != NOWHERE, []

        def matmul(layer: nn.Module, x: Tensor, weight: Tensor) -> Tensor:
            y = ops.linear(x, weight)
            if layer in stores:
                matches.append(torch.equal(y[is_cached], stores[layer][rows[is_cached]].float()))
            return y

        yield matmul
        if not all(matches):
            _LOG.warning(
                "The rollout's activations differ from training's, so none will be reused."
            )
            self.resize(0)

    def reader(self, rows: Tensor) -> Products:
        """Returns a matmul that reads its outputs from `rows` [tokens], and computes the rest."""
        stores, missing = self._stores, (rows == NOWHERE).nonzero()[:, 0]

        def matmul(layer: nn.Module, x: Tensor, weight: Tensor) -> Tensor:
            if layer in stores and len(missing) < len(rows):
                return ops.cached_linear(x, weight, stores[layer], rows, missing)
            return ops.linear(x, weight)

        return matmul
