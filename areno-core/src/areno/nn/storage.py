"""This module lays out a model's matrices for decoding on a CPU, which is bound by reading them."""

from collections.abc import Container
from itertools import accumulate

import torch
from torch import Tensor, nn

from areno.base.device import ALIGNMENT, HOST, large_block
from areno.nn.decoder import Decoder
from areno.nn.experts import Experts
from areno.nn.layers import Embedding, Linear


def matrices_of(model: Decoder) -> list[nn.Parameter]:
    owners = (m for m in model.modules() if isinstance(m, Embedding | Linear | Experts))
    return [p for owner in owners for p in owner.parameters(recurse=False) if p.ndim > 1]


def lay_out(model: Decoder, narrow: Container[Tensor]) -> None:
    """Gives the matrices empty places in one block, in order of use. The `narrow` ones are bf16."""
    matrices = matrices_of(model)
    dtypes = [torch.bfloat16 if matrix in narrow else matrix.dtype for matrix in matrices]
    sizes = [m.numel() * dtype.itemsize for m, dtype in zip(matrices, dtypes, strict=True)]
    *starts, total = accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0)
    block = large_block(total, HOST)
    for matrix, dtype, start, size in zip(matrices, dtypes, starts, sizes, strict=True):
        # Going through NumPy gives each matrix its own storage, so saving one saves no others.
        matrix.data = (
            torch.from_numpy(block.numpy()[start : start + size]).view(dtype).view_as(matrix)
        )
        # In a model that computes in fp32, narrow storage must change no result.
        vars(matrix)["rounds_inputs"] = model.placement.dtype == dtype == torch.bfloat16
