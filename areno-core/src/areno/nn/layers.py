"""Layers that treat each token alone. Their weights start empty: a checkpoint fills them."""

import torch
from torch import Tensor, nn

from areno import ops
from areno.nn.lora import Adapters


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, hidden_size))

    def forward(self, tokens: Tensor) -> Tensor:
        return ops.embedding(self.weight, tokens)


class Linear(nn.Module):
    """One matrix product. Several `out_sizes` fuse projections of the same input."""

    def __init__(self, in_size: int, *out_sizes: int, bias: bool = False) -> None:
        super().__init__()
        self.out_sizes = out_sizes
        self.weight = nn.Parameter(torch.empty(sum(out_sizes), in_size))
        self.bias = nn.Parameter(torch.empty(sum(out_sizes))) if bias else None
        self.adapters: Adapters | None = None

    def forward(self, x: Tensor) -> Tensor:
        y = ops.linear(x, self.weight, self.bias)
        return y if self.adapters is None else self.adapters.add_to(y, x, self.out_sizes)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(size))

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)


class GatedMLP(nn.Module):
    def __init__(self, hidden_size: int, inner_size: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_up = Linear(hidden_size, inner_size, inner_size, bias=bias)
        self.down = Linear(inner_size, hidden_size, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(ops.swiglu(self.gate_up(x)))
