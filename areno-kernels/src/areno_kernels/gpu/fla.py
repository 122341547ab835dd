"""Runs the delta rule over many tokens on flash-linear-attention's chunked kernels."""

import re
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import triton
from torch import Tensor

from areno.internal import delta_rule as op
from areno_kernels.gpu import optional
from areno_kernels.gpu.chips import chip_of

_LARGEST_KEY = 256


@cache
def _refuses_gradients(device: torch.device) -> bool:
    version = tuple(map(int, re.findall(r"\d+", triton.__version__)[:3]))
    return chip_of(device) == 90 and version < (3, 7, 1) and not find_spec("tilelang")


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    is_channelwise = log_decay.shape[3] > 1
    name = "kda:chunk_kda" if is_channelwise else "gated_delta_rule:chunk_gated_delta_rule"
    if q.dtype == torch.float32:
        chunked: Any = "its products would round fp32"
    elif q.shape[3] > _LARGEST_KEY:
        chunked = f"its keys are of at most {_LARGEST_KEY}"
    elif q.requires_grad and not is_channelwise and _refuses_gradients(q.device):
        chunked = "on Hopper its backward pass needs Triton 3.7.1, or tilelang"
    else:
        chunked = optional.find(f"fla.ops.{name}")
    if isinstance(chunked, str):
        optional.fall_back("The delta rule", "flash-linear-attention", chunked, "plain PyTorch")
        return op.reference(q, k, v, log_decay, beta, state)
    gates = log_decay if is_channelwise else log_decay[..., 0], beta[..., 0]
    by_token = (x.transpose(1, 2).contiguous() for x in (q, k, v, *gates))
    # Our queries are scaled already.
    output, state = chunked(*by_token, scale=1.0, initial_state=state, output_final_state=True)
    return output.transpose(1, 2), state
