"""Lays out a model's matrices for decoding on a CPU, which is bound by reading them."""

from collections.abc import Container
from itertools import accumulate

import torch
from torch import Tensor, nn

from areno.hardware.device import ALIGNMENT, HOST, large_block
from areno.nn.experts import ExpertBank
from areno.nn.layers import Embedding, Linear
from areno.nn.model import Model
from areno.ops.quantized import IntegerMatrix, Matrix, QuantizedMatrix


def matrices_of(model: Model, *more_owners: type[nn.Module]) -> list[nn.Parameter]:
    kinds = Embedding, Linear, ExpertBank, *more_owners
    owners = (module for module in model.modules() if isinstance(module, kinds))
    return [p for owner in owners for p in owner.parameters(recurse=False) if p.ndim > 1]


def shardable_matrices(model: Model) -> list[list[nn.Parameter]]:
    """Returns the matrices that FSDP shards: those outside the layers, and then each layer's."""
    apart = (p for part in (model.vision, model.score) if part for p in part.parameters())
    matrices = dict.fromkeys(matrices_of(model, QuantizedMatrix))
    by_layer = [[p for p in layer.parameters() if p in matrices] for layer in model.layers]
    others = {*apart, *(matrix for own in by_layer for matrix in own)}
    return [[matrix for matrix in matrices if matrix not in others], *by_layer]


def projections_of(model: Model) -> list[Linear]:
    return [module for module in model.layers.modules() if isinstance(module, Linear)]


def product_dtype(model: Model, matrix: Matrix) -> torch.dtype:
    """Returns the precision of products with `matrix`. In a model that computes in fp32, narrow
    storage must change no result. An integer product's error is far above bf16's."""
    if isinstance(matrix, IntegerMatrix):
        return torch.bfloat16
    return torch.promote_types(model.placement.dtype, matrix.dtype)


def lay_out(model: Model, narrow: Container[Tensor]) -> None:
    """Gives the matrices empty places in one block, in order of use. The `narrow` ones are bf16."""
    matrices, plain = matrices_of(model, QuantizedMatrix), {*matrices_of(model)}
    dtypes = [torch.bfloat16 if m in narrow and m in plain else m.dtype for m in matrices]
    sizes = [m.numel() * dtype.itemsize for m, dtype in zip(matrices, dtypes, strict=True)]
    *starts, total = accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0)
    block = large_block(total, HOST)
    for matrix, dtype, start, size in zip(matrices, dtypes, starts, sizes, strict=True):
        # Going through NumPy gives each matrix its own storage, so saving one saves no others.
        matrix.data = (
            torch.from_numpy(block.numpy()[start : start + size]).view(dtype).view_as(matrix)
        )


def mark_rounding(model: Model) -> None:
    """Tells a CPU's kernels which products round their operands and their results to bf16."""
    quantized = (module for module in model.modules() if isinstance(module, QuantizedMatrix))
    every: list[Matrix] = [*matrices_of(model), *quantized]
    for each in every:
        vars(each)["rounds_inputs"] = product_dtype(model, each) == torch.bfloat16
    for layer in projections_of(model):
        vars(layer.weight)["rounds_outputs"] = product_dtype(model, layer.weight) == torch.bfloat16
