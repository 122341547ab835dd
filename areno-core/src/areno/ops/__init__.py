"""The ops, each with a plain PyTorch reference that a kernels plugin may replace.

Matrices have the model's dtype. So do activations, unless the kernels widen bf16 matrices: then
activations are fp32, and a kernel may round them to bf16 for a matrix whose `rounds_inputs` is set.
If its `rounds_outputs` is set, `linear` must round its output, which can then be cached in 16 bits.
Vectors, angles, logits and states are fp32.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.batch.forest import PageTable, Visibility
from areno.ops.delta import delta_rule as delta_rule
from areno.ops.delta import delta_step as delta_step
from areno.ops.dispatch import Fused, Lookup, Op
from areno.ops.quantized import Matrix, dequantizing_linear
from areno.ops.ranking import top_mask as top_mask

# The reference attention holds scores of [heads, _QUERY_CHUNK, context] at a time.
_QUERY_CHUNK = 512

Activation = Literal["sigmoid", "silu", "gelu", "gelu_tanh", "softplus"]


@Lookup
def embedding(weight: Tensor, tokens: Tensor) -> Tensor:
    """Returns the rows [tokens, hidden] of `weight` [vocab, hidden] at `tokens` [tokens]. A kernel
    may add to `weight.grad` in place."""
    return F.embedding(tokens, weight)


@Op
def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    """Projects `x` [tokens, in] by `weight` [out, in] to [tokens, out]. A kernel may add to
    `weight.grad` in place."""
    if not isinstance(weight, Tensor):
        y = dequantizing_linear(x, weight)
        return y if bias is None else y + bias.to(y.dtype)
    return F.linear(x, weight, None if bias is None else bias.to(x.dtype))


@Fused
def cached_linear(
    x: Tensor, weight: Matrix, store: Tensor, rows: Tensor, missing: Tensor
) -> Tensor:
    """Returns `linear(x, weight)`, which `store` [slots, out] already holds at `rows` [tokens],
    except for the tokens at the indices `missing`. A kernel computes only those."""
    return linear(x, weight)


class LowRankTerm(NamedTuple):
    first: int  # the first output that the term adds to
    down: Tensor  # [rank, in]
    up: Tensor  # [outputs, rank]
    scale: float


@Fused
def add_low_rank(y: Tensor, x: Tensor, terms: Sequence[LowRankTerm]) -> Tensor:
    """Returns `y` [tokens, out] plus each term's projection of `x` [tokens, in]. The terms are in
    order and do not overlap. A kernel may add to `y`, and to the matrices' `grad`, in place."""
    edges = sorted({0, y.shape[1], *(t.first + n for t in terms for n in (0, len(t.up)))})
    sizes = [end - start for start, end in pairwise(edges)]
    parts = dict(zip(edges, y.split_with_sizes(sizes, dim=1), strict=False))
    for first, down, up, scale in terms:
        parts[first] = parts[first] + linear(linear(x, down) * scale, up)
    return torch.cat([*parts.values()], dim=1) if len(parts) > 1 else parts[0]


@Fused
def add_low_rank_by_row(
    y: Tensor, x: Tensor, adapters: Sequence[Sequence[LowRankTerm]], chosen: Tensor
) -> Tensor:
    """Computes `add_low_rank` with each token's `chosen` [tokens] adapter. It has no gradient."""
    for index, terms in enumerate(adapters):
        if terms:
            y = torch.where(chosen[:, None] == index, add_low_rank(y.clone(), x, terms), y)
    return y


@Op
def grouped_linear(x: Tensor, weight: Matrix, ends: Tensor) -> Tensor:
    """Projects `x` [tokens, in] to [tokens, out], each group by its `weight` [groups, out, in].

    Rows are sorted by group, and the groups end at `ends` [groups]. Any later rows give zeros.
    """
    *groups, rest = x.tensor_split(ends.tolist())
    if isinstance(weight, Tensor):
        products = [F.linear(*pair) for pair in zip(groups, weight, strict=True)]
    else:
        products = [dequantizing_linear(rows, weight, expert) for expert, rows in enumerate(groups)]
    return torch.cat([*products, x.new_zeros(len(rest), weight.shape[1])])


@Op
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises the last dimension of `x`."""
    return F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)


@Fused
def add_rms_norm(x: Tensor, y: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns `x + y` and the RMS norm of that sum."""
    total = x + y
    return total, rms_norm(total, weight, eps)


@Op
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates `x` [tokens, heads, dim] by angles [tokens, dim / 2], pairing i with i + dim / 2."""
    low, high = x.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


@Fused
def activate(x: Tensor, name: Activation) -> Tensor:
    """Applies an activation function to each value. torch's own give a value other bits at the end
    of a tensor than in its middle, so a layer that calls them is not batch-invariant."""
    return F.gelu(x, approximate="tanh") if name == "gelu_tanh" else getattr(F, name)(x)


@Op
def swiglu(x: Tensor) -> Tensor:
    """Returns silu(gate) * value [tokens, dim] for `x` [tokens, 2 * dim], with the gate first."""
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


@Op
def geglu(x: Tensor) -> Tensor:
    """Computes `swiglu` with the tanh approximation of GELU in place of SiLU."""
    gate, value = x.chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh") * value


@Lookup
def write_cache(store: Tensor, slots: Tensor, x: Tensor) -> None:
    """Writes `x` [tokens, ...] into the rows `slots` [tokens] of `store` [slots, ...], which may
    be bf16 although `x` is fp32."""
    store.index_copy_(0, slots, x.to(store.dtype))


@Op
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visibility: Visibility,
    scale: float,
    window: int | None = None,
    ahead: Tensor | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Computes causal attention of `q` [tokens, heads, dim] over `k`, `v` [slots, kv_heads, dim].

    A token sees the last `window` tokens, itself included. `ahead` [tokens] gives how many later
    tokens each one also sees. A `cap` soft-caps the scores with tanh. `sinks` [heads] are one more
    score for each head, which joins the softmax and has no value.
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
            seen = seen & (back < window) if window else seen
            inputs = queries.transpose(0, 1)[None], keys[None], values[None], seen
            if cap or sinks is not None:
                mixed = _attend_by_scores(*inputs, scale, cap, sinks)
            else:
                mixed = F.scaled_dot_product_attention(*inputs, scale=scale, enable_gqa=True)
            outputs.append(mixed[0].transpose(0, 1))
    return torch.cat(outputs)


def _attend_by_scores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * scale
    scores = ((scores / cap).tanh() * cap if cap else scores).masked_fill(~seen, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks[:, None, None])
    return (scores - total).exp().to(v.dtype) @ v


@Fused
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: PageTable,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Computes `attention` for a decode step, through a page table. The op has no gradient."""
    return attention(q, k, v, table.on_host(), scale, window, None, cap, sinks)


@Fused
def head_logits(x: Tensor, weight: Matrix, cap: float | None) -> Tensor:
    """Returns fp32 logits [rows, vocab] for `x` [rows, hidden] and `weight` [vocab, hidden]. A
    `cap` soft-caps the logits with tanh."""
    logits = linear(x, weight).to(torch.promote_types(x.dtype, torch.float32))
    return logits if cap is None else (logits / cap).tanh() * cap


@Fused
def head_logprobs(
    x: Tensor, weight: Tensor, cap: float | None, temperature: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each row's token log-prob and its entropy. A kernel never holds all the logits."""
    logits = head_logits(x, weight, cap)
    return token_logprobs(logits, temperature, tokens), entropy(logits, temperature)


def entropy(logits: Tensor, temperature: Tensor) -> Tensor:
    # The clamp turns a masked token's 0 * -inf into 0.
    every = (logits / temperature[:, None]).log_softmax(-1).clamp(min=-1e4)
    return -(every.exp() * every).sum(-1)


@Op
def token_logprobs(logits: Tensor, temperature: Tensor, tokens: Tensor) -> Tensor:
    """Returns the log-probs [rows] of `tokens` [rows] under `logits` [rows, vocab] at `temperature`
    [rows]. A kernel's backward pass may overwrite `logits`."""
    return (logits / temperature[:, None]).log_softmax(-1).gather(1, tokens[:, None])[:, 0]


@Op
def sample(logits: Tensor, temperature: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Samples a token for each row of `logits`, and returns the tokens and their log-probs.

    A row gets the first token whose cumulative probability passes its `uniform`, a float64 in
    [0, 1). The caller draws that number, so a seed belongs to a request and not to a batch.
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
    """Applies AdamW step `step` (from 1) in place with `grad * grad_scale`, then zeroes `grad`.

    Tensors are flat and fp32, except `rounded`, which gets the new `param` in the model's dtype.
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


def required_ops() -> list[str]:
    """Returns the names of the ops that a device needs kernels for, to be fast."""
    return [name for name, value in globals().items() if type(value) is Op]
