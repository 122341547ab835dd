"""`int8` and `int4`: frozen matrices whose products, forward and backward, are integer ones."""

import math
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from areno.internal import (
    IntegerMatrix,
    MemoryFormat,
    Model,
    Source,
    all_rows,
    located,
    named_shards,
    stored_slices,
)
from areno.plugin import ArenoError
from areno_quant import rounding
from areno_quant.layers import quantizable

_MOST_SHARE = 64  # no column counts as more times larger or smaller than the median
_SAMPLED_ROWS, _BANDS = 256, 4


class RotatedMatrix(IntegerMatrix):
    is_batch_invariant = True

    def __init__(self, shape: Sequence[int], bits: int, columns: Any = None) -> None:
        """The matrix is on the meta device. `columns` is the cut of a row-parallel one."""
        nn.Module.__init__(self)
        *rows, width = shape
        self.shape, self.bits, self.dtype = torch.Size(shape), bits, torch.float32
        self.factors, self.rotation = rounding.signs(width), math.gcd(width, rounding.SPAN)
        self.codebooks = rounding.codebooks() if bits == 4 else None
        self._columns, self._sizes = columns, torch.zeros(width, dtype=torch.float64, device="cpu")
        row_bytes = math.ceil(width / rounding.UNIT) * (34 if bits == 4 else rounding.UNIT)
        with torch.device("meta"):
            self.codes = nn.Parameter(torch.empty(*rows, row_bytes, dtype=torch.uint8), False)
            self.scales = nn.Parameter(torch.empty(*rows, 1), False)

    def balance(self, weight: Tensor) -> None:
        """Takes a stored tensor into account for `factors`, which move size from a column to its
        input. An unusually small column is a sign of a huge input, which would drown the others,
        so all of its size moves. A large column shares its size evenly."""
        rows = self._own_rows(weight)
        sizes = rows[:: max(1, len(rows) // _SAMPLED_ROWS)].double().abs()
        self._sizes += (sizes / sizes.mean(1, keepdim=True)).nan_to_num().sum(0)
        shares = (
            (self._sizes / self._sizes.median()).nan_to_num(1).clamp(1 / _MOST_SHARE, _MOST_SHARE)
        )
        # Rounded so coarsely, the factors do not depend on the order of these sums.
        self.factors = rounding.signs(len(shares)) * shares.minimum(shares.sqrt()).bfloat16()

    def encoded(self, weight: Tensor) -> dict[str, Tensor]:
        own = self._own_rows(weight)
        own = own if own.dtype == torch.bfloat16 else own.float()
        found = rounding.integer_encode(own, 1 / self.factors, self.rotation, self.codebooks)
        codes, scales = (each.unflatten(0, weight.shape[:-1]) for each in found)
        return {"codes": codes, "scales": scales}

    def dequantized(self, expert: int | None = None) -> Tensor:
        values, scales = self._integers(expert)
        return rounding.hadamard(values * scales, self.rotation) * self.factors

    def multiply(self, a: Tensor, expert: int | None, is_projection: bool) -> Tensor:
        values, scales = self._integers(expert)
        if is_projection:
            rotated = rounding.hadamard(a.float() * self.factors, self.rotation)
            return _product(rotated, values.T, scales.T, rounding.INPUTS).to(a.dtype)
        rotated = _product(a.float() * scales.T, values, 1.0, rounding.GRADIENTS)
        return (rounding.hadamard(rotated, self.rotation) * self.factors).to(a.dtype)

    def _own_rows(self, weight: Tensor) -> Tensor:
        width = self._columns.whole if self._columns else self.shape[-1]
        if weight.shape[-1] != width:
            raise ArenoError(
                f"A matrix has shape {[*weight.shape]}, but its config.json implies rows of "
                f"{width}. The two files are of different models."
            )
        rows = weight.reshape(-1, width)
        return self._columns.of(rows) if self._columns else rows

    def _integers(self, expert: int | None) -> tuple[Tensor, Tensor]:
        codes, scales = (each[... if expert is None else expert] for each in self.parameters())
        return rounding.integers(codes, self.codebooks)[..., : self.shape[-1]], scales


def _product(a: Tensor, b: Tensor, scales: Tensor | float, grouping: rounding.Grouping) -> Tensor:
    """Returns `a @ b * scales`, for integers `b`. float64 holds each span's integer sum exactly."""
    total = a.new_zeros(len(a), b.shape[1])
    for left, right in zip(a.split(rounding.SPAN, 1), b.split(rounding.SPAN), strict=True):
        rounded, scale = rounding.round_operand(left, grouping)
        total += (rounded.double() @ right.double()).float() * scale * scales
    return total


def _some_rows(stored: Any) -> Tensor:
    """Reads a few evenly spaced bands of a large matrix, and all of any other tensor."""
    height, *rest = stored.get_shape()
    if len(rest) != 1 or height <= _SAMPLED_ROWS:
        return stored[...]
    starts = (height * band // _BANDS for band in range(_BANDS))
    return torch.cat([stored[start : start + _SAMPLED_ROWS // _BANDS] for start in starts])


class Int8(MemoryFormat):
    name, bits = "int8", 8

    def prepare(self, model: Model, unquantized: Container[Tensor]) -> None:
        if model.placement.on_gpu:
            raise ArenoError(
                f"{self.name} weights run only on a CPU. On a GPU, give --quantize none or nf4."
            )
        for owner, leaf in [*quantizable(model)]:
            plain, cuts = owner.get_parameter(leaf), vars(owner).get("cuts", {}).get(leaf, ())
            # A rank encodes its own columns, so to the loader its rows look whole.
            columns = next((replace(c, dim=1) for c in cuts if c.dim == plain.ndim - 1), None)
            matrix = RotatedMatrix(plain.shape, self.bits, columns)
            vars(matrix)["cuts"] = {"codes": cuts, "scales": cuts} if cuts and not columns else {}
            vars(matrix)["out_sizes"] = vars(owner).get("out_sizes", [len(plain)])
            delattr(owner, leaf)
            setattr(owner, leaf, matrix)
        if model.score is None:  # logits are too sensitive for 4 bits
            vars(model)["integer_head"] = RotatedMatrix(model.head_weight.shape, 8)

    @contextmanager
    def loading(self, model: Model, source: Source) -> Iterator[None]:
        named = named_shards(model, source.adapter)
        for name, stored in stored_slices(source):  # the parts of a fused matrix share factors
            place, shards = located(model, named, source.adapter.locate(name), stored)
            if f"{place.name}.codes" in named:
                matrix = model.get_submodule(shards[0].path)
                assert isinstance(matrix, RotatedMatrix)
                matrix.balance(stored[...].mT if place.is_transposed else _some_rows(stored))
        yield
        if isinstance(head := model.integer_head, RotatedMatrix):
            head.balance(weight := all_rows(model.head_weight).detach())
            head.load_state_dict(head.encoded(weight), assign=True)
            vars(head)["made_from"] = model.head_weight


class Int4(Int8):
    name, bits = "int4", 4
