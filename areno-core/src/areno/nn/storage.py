"""This module lays out a model's matrices for CPU decoding, which is bound by reading them."""

from itertools import accumulate

import torch
from torch import Tensor

from areno.base.device import ALIGNMENT, HOST, large_block
from areno.nn.decoder import Decoder
from areno.nn.experts import Experts
from areno.nn.layers import Embedding, Linear
from areno.ops import dispatch


def lay_out(model: Decoder) -> None:
    """Packs the matrices into one block, in order of use. Frozen ones become bf16 if lossless."""
    if model.placement.on_gpu or model.placement.dtype != torch.float32:
        return
    owners = (m for m in model.modules() if isinstance(m, Embedding | Linear | Experts))
    matrices = [p for owner in owners for p in owner.parameters(recurse=False) if p.ndim > 1]
    dtypes = [torch.bfloat16 if _can_narrow(matrix) else matrix.dtype for matrix in matrices]
    sizes = [m.numel() * dtype.itemsize for m, dtype in zip(matrices, dtypes, strict=True)]
    *starts, total = accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0)
    block = large_block(total, HOST)
    for matrix, dtype, start, size in zip(matrices, dtypes, starts, sizes, strict=True):
        # Going through NumPy gives each matrix its own storage, so saving one saves no others.
        own = torch.from_numpy(block.numpy()[start : start + size])
        matrix.data = own.view(dtype).view_as(matrix).copy_(matrix.data)


def _can_narrow(matrix: Tensor) -> bool:
    if matrix.requires_grad or not dispatch.kernels_for(HOST.type).widens_bf16:
        return False
    return not matrix.data.view(torch.int32).bitwise_and(0xFFFF).any()
