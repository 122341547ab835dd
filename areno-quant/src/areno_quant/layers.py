"""Swaps a model's matrices for quantized ones, and back."""

import math
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from areno.internal import ExpertBank, Model, matrices_of
from areno.plugin import Linear, QuantizedMatrix, WeightFormat


class BlockFormat(WeightFormat):
    """The base of our formats, which all hold a matrix as a `QuantizedMatrix`."""

    def prepare(self, model: Model, unquantized: Container[Tensor]) -> None:
        for owner, leaf in [*quantizable(model)]:
            if owner.get_parameter(leaf) not in unquantized:
                _make_quantized(owner, leaf, len(self.table), self.block)

    def dequantize(self, model: Model) -> None:
        for owner, leaf in [*quantizable(model)]:
            if isinstance(matrix := getattr(owner, leaf), QuantizedMatrix):
                setattr(owner, leaf, nn.Parameter(matrix.dequantized(), requires_grad=False))
        for matrix in matrices_of(model):
            matrix.data = matrix.data.to(model.placement.dtype)
        model.weight_format = None


def quantizable(model: Model) -> Iterator[tuple[nn.Module, str]]:
    """Yields the owner and the name of each projection's and each layer of experts' matrix. As in
    bitsandbytes, the embeddings, the head and the routers stay whole."""
    for module in model.layers.modules():
        if isinstance(module, Linear) and len(module.weight.shape) == 2:
            yield module, "weight"
        elif isinstance(module, ExpertBank):
            yield from ((module, name) for name in module.matrix_names)


def _make_quantized(owner: nn.Module, leaf: str, table_size: int, block: int) -> None:
    """Puts an empty `QuantizedMatrix` in place of a skeleton's parameter, sharded as that is."""
    plain, cuts = owner.get_parameter(leaf), vars(owner).get("cuts", {}).get(leaf, ())
    last = plain.ndim - 1
    # Where a row or a shard ends inside a block, the blocks get smaller and repeat their scale.
    edges = (edge for cut in cuts if cut.dim == last for edge in (cut.start, cut.whole))
    block = math.gcd(block, plain.shape[last], *edges)
    bits = 4 if table_size <= 16 and not block % 2 else 8
    with torch.device("meta"):
        matrix = QuantizedMatrix(plain.shape, bits, block, plain.dtype)

    def in_units(cut: Any, size: int) -> Any:
        sizes = {name: getattr(cut, name) // size for name in ("start", "size", "whole")}
        return replace(cut, **sizes) if cut.dim == last else cut

    units = {"codes": 8 // bits, "scales": block} if cuts else {}
    vars(matrix)["cuts"] = {k: tuple(in_units(c, size) for c in cuts) for k, size in units.items()}
    vars(matrix)["out_sizes"] = vars(owner).get("out_sizes", [len(plain)])
    delattr(owner, leaf)
    setattr(owner, leaf, matrix)
