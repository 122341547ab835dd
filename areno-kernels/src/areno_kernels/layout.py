"""Gives tensors the strides that the kernels can read in place."""

from torch import Tensor


def by_head(x: Tensor) -> Tensor:
    """Returns `x` as [tokens, heads, dim] with a contiguous last dimension.

    A slice of a wider tensor with that layout is not copied.
    """
    x = x if x.ndim == 3 else x.reshape(-1, 1, x.shape[-1])
    return x if x.stride(2) == 1 else x.contiguous()
