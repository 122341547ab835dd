"""The delta rule over many tokens, on flash-linear-attention's chunked kernels."""

from typing import Any

import torch
from torch import Tensor

from areno.plugin import delta_rule as op
from areno_kernels.gpu import optional

_LARGEST_KEY = 256


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    is_channelwise = log_decay.shape[3] > 1
    name = "kda:chunk_kda" if is_channelwise else "gated_delta_rule:chunk_gated_delta_rule"
    if q.dtype == torch.float32:
        chunked: Any = "its products would round fp32"
    elif q.shape[3] > _LARGEST_KEY:
        chunked = f"its keys are of at most {_LARGEST_KEY}"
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
