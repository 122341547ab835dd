"""Embeddings, linear layers, norms and MLPs. Weights are empty until a checkpoint is loaded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from areno import ops
from areno.batch.forest import Products
from areno.distributed.group import ALONE, Cut, Group
from areno.nn.lora import Adapters, active
from areno.nn.sharding import Splittable, shrink
from areno.ops.quantized import Matrix

_PRODUCTS: ContextVar[Products | None] = ContextVar("products", default=None)


@contextmanager
def using_products(products: Products | None) -> Iterator[None]:
    """Makes every `Linear` get its matrix product from `products`, unless that is None."""
    before = _PRODUCTS.set(products)
    try:
        yield
    finally:
        _PRODUCTS.reset(before)


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, hidden_size))
        self._tp, self._first = ALONE, 0

    def split(self, tp: Group, vocabulary: Cut) -> None:
        shrink(self, "weight", vocabulary)
        self._tp, self._first = tp, vocabulary.start

    def forward(self, tokens: Tensor) -> Tensor:
        if self._tp.size == 1:
            return ops.embedding(self.weight, tokens)
        rows = (tokens - self._first).clamp(0, len(self.weight) - 1)
        is_ours = rows + self._first == tokens
        return self._tp.fan_in(ops.embedding(self.weight, rows) * is_ours[:, None])


class Linear(nn.Module):
    """One matrix product. Several `out_sizes` fuse projections of the same input."""

    is_batch_invariant = True

    def __init__(self, in_size: int, *out_sizes: int, bias: bool = False) -> None:
        super().__init__()
        self.out_sizes = out_sizes
        self.weight = nn.Parameter(torch.empty(sum(out_sizes), in_size))
        self.bias = nn.Parameter(torch.empty(sum(out_sizes))) if bias else None
        self.adapters: Adapters | None = None
        self.tp = ALONE
        self.cuts: dict[str, tuple[Cut, ...]] = {}
        self._has_all_inputs = True

    def split_outputs(self, tp: Group, *cuts: Cut) -> None:
        """Makes the layer column-parallel: each rank computes its own slice of the outputs."""
        self.tp, self.out_sizes = tp, tuple(cut.size for cut in cuts)
        for leaf in dict(self.named_parameters()):
            shrink(self, leaf, *cuts)

    def split_inputs(self, tp: Group, unit: int = 1) -> None:
        """Makes the layer row-parallel: each rank takes a slice of the inputs, and all-reduces."""
        self.tp, self._has_all_inputs = tp, False
        shrink(self, "weight", tp.cut(self.weight.shape[1], unit, dim=1))

    def forward(self, x: Tensor) -> Tensor:
        if self._has_all_inputs:
            return self._product(self.tp.fan_out(x), self.bias)
        y = self.tp.fan_in(self._product(x, None))
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """Returns an unfused layer's weight in `dtype`, dequantized and with any adapter added."""
        stored: Matrix = self.weight
        weight = (stored if isinstance(stored, Tensor) else stored.dequantized()).to(dtype)
        (_,) = self.out_sizes  # a fused projection may have several adapters
        adapter = active(self.adapters, "0")
        return adapter.added_to(weight).to(dtype) if adapter else weight

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if products := _PRODUCTS.get():
            y = products(self, x, self.weight)
            y = y if bias is None else y + bias
        else:
            y = ops.linear(x, self.weight, bias)
        return y if self.adapters is None else self.adapters.add_to(y, x, self.out_sizes)


class RMSNorm(nn.Module):
    """An `RMSNorm` normalises its input and, if `weighted`, scales it by `offset + weight`."""

    is_batch_invariant = True

    def __init__(self, size: int, eps: float, offset: float = 0.0, weighted: bool = True) -> None:
        super().__init__()
        self.eps, self._offset = eps, offset
        self.weight = nn.Parameter(torch.empty(size)) if weighted else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self._scale(x), self.eps)

    def of_sum(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `x + y` and the norm of that sum."""
        return ops.add_rms_norm(x, y, self._scale(x), self.eps)

    def _scale(self, x: Tensor) -> Tensor:
        if self.weight is None:
            return x.new_ones(x.shape[-1], dtype=torch.float32)
        return self.weight + self._offset if self._offset else self.weight

    def share_among(self, tp: Group) -> None:
        """Marks the weight of a per-head norm as replicated across ranks that split the heads."""
        if self.weight is not None:
            shrink(self, "weight", tp.everywhere(len(self.weight)))


# A gated activation maps [tokens, 2 * dim], the gate and then the value, to [tokens, dim].
Gate = Callable[[Tensor], Tensor]


class GatedMLP(Splittable):
    is_batch_invariant = True

    def __init__(
        self, hidden_size: int, inner_size: int, bias: bool = False, gate: Gate = ops.swiglu
    ) -> None:
        super().__init__()
        self.gate_up = Linear(hidden_size, inner_size, inner_size, bias=bias)
        self.down = Linear(inner_size, hidden_size, bias=bias)
        self._gate = gate

    def can_split(self, ranks: int) -> bool:
        return ranks <= self.down.weight.shape[1]

    def split(self, tp: Group) -> None:
        self.gate_up.split_outputs(tp, *map(tp.cut, self.gate_up.out_sizes))
        self.down.split_inputs(tp)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self._gate(self.gate_up(x)))
