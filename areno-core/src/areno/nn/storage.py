"""Keeps frozen fp32 matrices in bf16 where no bit is lost. Decoding then reads half as much."""

from itertools import accumulate

import numpy
import torch
from torch import Tensor

from areno.nn.decoder import Decoder
from areno.nn.experts import Experts
from areno.nn.layers import Embedding, Linear
from areno.ops import dispatch

_LINE = 32  # values in a cache line


def narrow_frozen(model: Decoder) -> None:
    placement = model.placement
    if (
        placement.dtype != torch.float32
        or not dispatch.kernels_for(placement.device.type).widens_bf16
    ):
        return
    owners = (m for m in model.modules() if isinstance(m, Embedding | Linear | Experts))
    matrices = [p for owner in owners for p in owner.parameters(recurse=False) if p.ndim > 1]
    narrow = [p for p in matrices if not p.requires_grad and _fits_bf16(p)]
    sizes = [-(-parameter.numel() // _LINE) * _LINE for parameter in narrow]
    # One block, in the order of use. NumPy asks the system for large pages, and torch does not.
    block = torch.from_numpy(numpy.empty(sum(sizes) + _LINE, numpy.int16)).view(torch.bfloat16)
    starts = accumulate(sizes, initial=-block.data_ptr() // 2 % _LINE)
    for parameter, start in zip(narrow, starts, strict=False):
        place = block[start : start + parameter.numel()].view_as(parameter)
        parameter.data = place.copy_(parameter.data)


def _fits_bf16(matrix: Tensor) -> bool:
    return not matrix.data.view(torch.int32).bitwise_and(0xFFFF).any()
