"""Makes the code of `transformers` between our layers batch-invariant, where that can be done."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from areno.plugin import activate, linear

# These ops of torch only move values, round as IEEE 754 says, use one routine for every position
# in a tensor, or sum each row in an order of its own.
_INVARIANT = {
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "sqrt", "rsqrt", "reciprocal", "floor"),
    *("exp", "log", "log1p", "tanh", "erf", "cos", "sin", "relu", "clamp", "clamp_min", "where"),
    *("eq", "ne", "lt", "le", "gt", "ge", "bitwise_not", "masked_fill", "maximum", "minimum"),
    *("clone", "copy", "_to_copy", "_unsafe_view", "cat", "stack", "repeat", "constant_pad_nd"),
    *("flip", "roll", "embedding", "index", "index_select", "gather", "scatter", "unsafe_split"),
    *("arange", "full", "zeros", "ones", "zeros_like", "ones_like", "full_like", "empty_like"),
    *("new_zeros", "new_ones", "new_empty", "empty", "fill", "zero", "scalar_tensor"),
    *("native_layer_norm", "topk", "sort", "max", "amax"),
}
_ALONG_ROWS = {"sum", "mean", "_softmax", "linalg_vector_norm", "var"}


def is_invariant(op: Any, args: Any) -> bool:
    """Returns whether a call of an aten op gives a token the same bits in any batch."""
    name = op.overloadpacket.__name__.removesuffix("_")
    if name in _ALONG_ROWS:
        dims = args[2 if name == "linalg_vector_norm" else 1 :][:1] or [None]
        return dims[0] in (-1, args[0].ndim - 1, [-1], [args[0].ndim - 1])
    if name == "pow":
        return not torch.is_tensor(args[1]) and args[1] in (2, 3, 0.5, -0.5, -1)
    if name in ("mm", "bmm"):  # RoPE's angles are an outer product, which sums nothing
        return bool(args[0].shape[-1] == 1)
    return op.is_view or name in _INVARIANT


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return activate(x, "gelu_tanh" if approximate == "tanh" else "gelu")


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], len(weight))


def _sigmoid(x: Tensor) -> Tensor:
    return activate(x, "sigmoid")


def _silu(x: Tensor, inplace: bool = False) -> Tensor:
    return x.copy_(activate(x.clone(), "silu")) if inplace else activate(x, "silu")


def _softplus(x: Tensor, *others: Any, **options: Any) -> Tensor:
    return F.softplus(x.double(), *others, **options).float()


_OURS: dict[Any, Callable[..., Tensor]] = {
    F.gelu: _gelu,
    F.linear: _linear,
    F.silu: _silu,
    F.softplus: _softplus,
    torch.sigmoid: _sigmoid,
    Tensor.sigmoid: _sigmoid,
}


class OurKernels(TorchFunctionMode):
    """Inside an `OurKernels`, the functions whose bits depend on the batch run as our ops."""

    def __init__(self, around: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        super().__init__()
        self._around = around

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OURS and args and args[0].dtype == torch.float32:
            with self._around():
                return _OURS[func](*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
