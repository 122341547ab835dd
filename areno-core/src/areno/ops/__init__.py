"""Each op's signature and its plain PyTorch reference. A kernels plugin may replace any of them.

Activations and matrices have the model's dtype. Vectors, angles, logits and states are fp32.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.batch.forest import PageTable, Visibility
from areno.ops.delta import delta_rule as delta_rule
from areno.ops.delta import delta_step as delta_step
from areno.ops.dispatch import Fused, Op

# The reference attention's scores are [heads, this many queries, context] at a time.
_QUERY_CHUNK = 512


@Op
def embedding(weight: Tensor, tokens: Tensor) -> Tensor:
    """[vocab, hidden], [tokens] -> [tokens, hidden]. Kernels may add to `weight.grad` in place."""
    return F.embedding(tokens, weight)


@Op
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[tokens, in], [out, in] -> [tokens, out]. Kernels may add to `weight.grad` in place."""
    return F.linear(x, weight, None if bias is None else bias.to(x.dtype))


@Op
def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """[tokens, in], [groups, out, in] -> [tokens, out].

    Rows lie by group, up to `ends` [groups]. Those after the last group give zeros.
    """
    *groups, rest = x.tensor_split(ends.tolist())
    products = [F.linear(*pair) for pair in zip(groups, weight, strict=True)]
    return torch.cat([*products, x.new_zeros(len(rest), weight.shape[1])])


@Op
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises the last dimension of `x`."""
    return F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)


@Fused
def add_rms_norm(x: Tensor, y: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The sum, and its norm."""
    total = x + y
    return total, rms_norm(total, weight, eps)


@Op
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates [tokens, heads, dim] by angles [tokens, dim / 2], pairing i with i + dim / 2."""
    low, high = x.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


@Op
def swiglu(x: Tensor) -> Tensor:
    """[tokens, 2 * dim], the gate and then the value -> [tokens, dim]."""
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


@Op
def geglu(x: Tensor) -> Tensor:
    """As `swiglu`, with GELU's tanh form."""
    gate, value = x.chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh") * value


@Op
def write_cache(store: Tensor, slots: Tensor, x: Tensor) -> None:
    """Puts x [tokens, ...] in its `slots` [tokens] of store [slots, ...]."""
    store.index_copy_(0, slots, x)


@Op
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visibility: Visibility,
    scale: float,
    window: int | None = None,
    ahead: Tensor | None = None,
) -> Tensor:
    """Causal attention of q [tokens, heads, dim] over k, v [slots, kv_heads, dim].

    A token sees `window` tokens, itself the last, and also the next `ahead` [tokens].
    """
    runs = visibility.runs.tolist()
    segments = pairwise(visibility.token_offsets.tolist())
    contexts = pairwise(visibility.run_offsets.tolist())
    outputs = []
    for (start, end), (first_run, end_run) in zip(segments, contexts, strict=True):
        spans = [torch.arange(first, first + count) for first, count in runs[first_run:end_run]]
        slots = torch.cat(spans).to(q.device)
        keys, values = k[slots].transpose(0, 1), v[slots].transpose(0, 1)
        depths = torch.arange(len(slots), device=q.device)
        for first in range(start, end, _QUERY_CHUNK):
            own = slice(first, min(end, first + _QUERY_CHUNK))
            queries = q[own]
            back = depths[first - end :][: len(queries), None] - depths  # [queries, keys]
            seen = back >= (0 if ahead is None else -ahead[own, None])
            mixed = F.scaled_dot_product_attention(
                queries.transpose(0, 1)[None],
                keys[None],
                values[None],
                attn_mask=seen & (back < window) if window else seen,
                scale=scale,
                enable_gqa=True,
            )
            outputs.append(mixed[0].transpose(0, 1))
    return torch.cat(outputs)


@Fused
def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, table: PageTable, scale: float, window: int | None = None
) -> Tensor:
    """`attention` for a decode step. It has no gradient."""
    return attention(q, k, v, table.on_host(), scale, window)


@Fused
def head_logits(x: Tensor, weight: Tensor, cap: float | None) -> Tensor:
    """[rows, hidden], [vocab, hidden] -> [rows, vocab] in fp32, squashed to within `cap`."""
    logits = linear(x, weight).to(torch.promote_types(x.dtype, torch.float32))
    return logits if cap is None else (logits / cap).tanh() * cap


@Fused
def head_logprobs(
    x: Tensor, weight: Tensor, cap: float | None, temperature: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's log-prob of its token, and its entropy. A kernel never holds all the logits."""
    logits = head_logits(x, weight, cap)
    return token_logprobs(logits, temperature, tokens), entropy(logits, temperature)


def entropy(logits: Tensor, temperature: Tensor) -> Tensor:
    # The floor makes a dropped token's 0 * -inf a plain 0.
    every = (logits / temperature[:, None]).log_softmax(-1).clamp(min=-1e4)
    return -(every.exp() * every).sum(-1)


@Op
def token_logprobs(logits: Tensor, temperature: Tensor, tokens: Tensor) -> Tensor:
    """[rows, vocab], [rows], [rows] -> [rows]. A kernel's backward pass may overwrite `logits`."""
    return (logits / temperature[:, None]).log_softmax(-1).gather(1, tokens[:, None])[:, 0]


@Op
def sample(logits: Tensor, temperature: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's first token whose cumulative probability passes `uniform`, and its log-prob.

    `uniform` is float64, in [0, 1). The caller draws it, so a seed belongs to a request and
    not to a batch.
    """
    logprobs = (logits / temperature[:, None]).log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    tokens = (cumulative <= uniform[:, None] * cumulative[:, -1:]).sum(-1)
    return tokens, logprobs.gather(1, tokens[:, None])[:, 0]


@Op
def adamw(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    rounded: Tensor | None = None,
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    grad_scale: float,
) -> None:
    """Applies update number `step` (from 1) in place, with `grad * grad_scale`; zeroes `grad`.

    All are flat and fp32, but for `rounded`: a copy of `param` in the model's dtype, to refresh.
    """
    grad *= grad_scale
    exp_avg.lerp_(grad, 1 - betas[0])
    exp_avg_sq.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
    denominator = torch.div(exp_avg_sq, 1 - betas[1] ** step, out=grad).sqrt_().add_(eps)
    param.mul_(1 - lr * weight_decay).addcdiv_(
        exp_avg, denominator, value=-lr / (1 - betas[0] ** step)
    )
    grad.zero_()
    if rounded is not None:
        rounded.copy_(param)
