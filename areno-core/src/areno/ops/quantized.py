"""The two layouts in which kernels take a quantized matrix, of any format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def dequantize(codes: Tensor, scales: Tensor, table: Tensor) -> Tensor:
    """Returns `table[codes]` in fp32, with each block of a row multiplied by its scale."""
    values = table.index_select(0, codes.flatten().int()).view(*scales.shape, -1)
    return values.mul_(scales[..., None]).flatten(-2)


class QuantizedMatrix(nn.Module):
    """A `QuantizedMatrix` stands for a frozen weight [out, in], or [experts, out, in].

    A value is `table[code] * scale`, rounded to `dtype`. `block` neighbours in a row share a scale.
    Codes of 4 bits lie two to a byte, with the first in the low half.
    """

    requires_grad = False
    is_batch_invariant = True
    table: Tensor

    def __init__(self, shape: Sequence[int], bits: int, block: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.bits, self.block, self.dtype = torch.Size(shape), bits, block, dtype
        *rows, width = shape
        self.codes = nn.Parameter(torch.empty(*rows, width * bits // 8, dtype=torch.uint8), False)
        self.scales = nn.Parameter(torch.empty(*rows, width // block), False)
        self.register_buffer("table", torch.empty(1 << bits), persistent=False)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def packed(self, codes: Tensor) -> Tensor:
        """Returns `codes`, which are one to a byte, as this matrix stores them."""
        return codes if self.bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4

    def dequantized(self, expert: int | None = None) -> Tensor:
        codes, scales = (each[... if expert is None else expert] for each in self.parameters())
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1)
        return dequantize(codes, scales, self.table).to(self.dtype)

    def multiply(self, a: Tensor, expert: int | None, is_projection: bool) -> Tensor:
        """Returns `a @ weight.T` for a projection, or else `a @ weight`, in plain PyTorch."""
        weight = self.dequantized(expert).to(a.dtype)
        return F.linear(a, weight) if is_projection else a @ weight


class IntegerMatrix(QuantizedMatrix, ABC):
    """A frozen weight whose products are integer ones: each rounds its other operand to 8 bits.

    A row was divided by `factors`, rotated by a Hadamard transform of each `rotation` values, and
    padded to a multiple of 64. `scales` [..., out, 1] undo its rounding and the transform's size.
    An 8-bit code is a value plus 128. With 4 bits, each 64 values are the low and then the high
    halves of 32 bytes. A row then ends with a byte for each 32 values, which names their codebook.
    """

    codebooks: Tensor | None  # [64, 16] of 8-bit codes, for 4 bits only
    factors: Tensor  # [in]
    rotation: int
    made_from: Tensor | None = None  # the parameter that it is a copy of, if the model keeps that

    @abstractmethod
    def encoded(self, weight: Tensor) -> dict[str, Tensor]:
        """Returns the `codes` and `scales` of this rank's columns of a whole stored tensor."""


Matrix = Tensor | QuantizedMatrix


class _DequantizingLinearFunction(torch.autograd.Function):
    """The backward pass dequantizes again, or autograd would keep every layer's whole matrix."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QuantizedMatrix, expert: int | None) -> Tensor:
        ctx.weight, ctx.expert = weight, expert
        return weight.multiply(x, expert, is_projection=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.weight.multiply(grad, ctx.expert, is_projection=False), None, None


def dequantizing_linear(x: Tensor, weight: QuantizedMatrix, expert: int | None = None) -> Tensor:
    if not len(x):  # most experts get no token of a decode step
        return x[:, :1].expand(0, weight.shape[-2])
    return _DequantizingLinearFunction.apply(x, weight, expert)
