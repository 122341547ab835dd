"""Computes the gated delta rule (Yang et al. 2024), a chunk of tokens at a time.

Each token does: S <- exp(g) * S;  u = beta * (v - k S);  S <- S + outer(k, u);  out = q S.
Within a chunk, the u's solve one triangular system, so only the chunks run one after another.
"""

import torch
from torch import Tensor

from areno.ops.dispatch import Fused, Op

# With a decay per channel, a chunk holds [tokens, tokens, key] factors, so chunks are shorter.
_CHUNK, _CHANNELWISE_CHUNK = 64, 16


@Op
def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the outputs [..., value] and the last state, from `state` [batch, heads, key, value].

    `q` and `k` are [batch, heads, tokens, key], `v` is [..., value], `log_decay` [..., key or 1]
    and `beta` [..., 1]. A token whose `beta` and `log_decay` are 0 is padding, and changes nothing.
    """
    size, outputs = _CHUNK if log_decay.shape[-1] == 1 else _CHANNELWISE_CHUNK, []
    inputs = (x.to(state.dtype).split(size, dim=2) for x in (q, k, v, log_decay, beta))
    for chunk in zip(*inputs, strict=True):
        output, state = _chunk(state, *chunk)
        outputs.append(output)
    return torch.cat(outputs, dim=2).to(v.dtype), state


@Fused
def delta_step(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, slots: Tensor
) -> Tensor:
    """Runs `delta_rule` for one token per row, updating `slots` [batch] of `states` in place."""
    output, after = delta_rule(q, k, v, log_decay, beta, states.index_select(0, slots))
    states.index_copy_(0, slots, after)
    return output


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    since_start = log_decay.cumsum(2)
    # The log decay from token j to i is [..., i, j, key or 1]. Ratios of decays would overflow.
    between = since_start.unsqueeze(3) - since_start.unsqueeze(2)
    later = torch.ones(*between.shape[2:4], dtype=torch.bool, device=q.device).triu(1)
    decay = between.masked_fill(later[..., None], -torch.inf).exp()
    if decay.shape[-1] == 1:
        keys, queries = (x @ k.mT * decay[..., 0] for x in (k, q))
    else:
        keys, queries = (decay * k.unsqueeze(2) @ torch.stack([k, q], dim=-1)).unbind(-1)

    kept = since_start.exp()
    errors = beta * (v - (k * kept) @ state)
    updates = torch.linalg.solve_triangular(
        (beta * keys).tril(-1), errors, upper=False, unitriangular=True
    )
    output = (q * kept) @ state + queries @ updates
    return output, kept[:, :, -1, :, None] * state + (k * decay[:, :, -1]).mT @ updates
