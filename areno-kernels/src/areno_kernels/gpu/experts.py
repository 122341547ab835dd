"""The experts' grouped GEMM in Triton. The groups' sizes stay on the device."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.internal import Matrix
from areno_kernels.gpu.chips import uses_tensor_cores
from areno_kernels.gpu.launch import blocks, launch, padded
from areno_kernels.gpu.quantized import quantized_linear
from areno_kernels.gpu.tiles import group_of_tile, matrix_tile, product
from areno_kernels.gradients import gradient_buffer


@triton.jit(do_not_specialize=["groups"])
def _grouped(
    x, matrices, out, ends, groups, width, depth, col_stride, depth_stride,
    GROUPS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    group, first, end = group_of_tile(ends, groups, tl.program_id(0), GROUPS, ROWS)
    if first < end:
        rows = first + tl.arange(0, ROWS)
        cols = tl.program_id(1) * COLS + tl.arange(0, COLS)
        is_row, is_col = rows < end, cols < width
        matrix = matrices + group.to(tl.int64) * width * depth
        total = matrix_tile(
            x, rows, is_row, matrix, cols, is_col, depth, col_stride, depth_stride, DEPTH
        )
        at = rows.to(tl.int64)[:, None] * width + cols[None, :]
        tl.store(out + at, total, is_row[:, None] & is_col[None, :])


@triton.jit
def _add_gradients(grad, x, buffer, ends, outputs, inputs, SIDE: tl.constexpr, ROWS: tl.constexpr):
    group = tl.program_id(2)
    start = tl.load(ends + group - 1, group > 0, 0).to(tl.int32)
    stop = tl.load(ends + group).to(tl.int32)
    if start < stop:
        outs = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[:, None]
        ins = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
        total = tl.zeros((SIDE, SIDE), tl.float32)
        for done in range(start, stop, ROWS):
            rows = done + tl.arange(0, ROWS).to(tl.int64)
            across, down = rows[None, :], rows[:, None]
            left = tl.load(grad + across * outputs + outs, (across < stop) & (outs < outputs), 0)
            right = tl.load(x + down * inputs + ins, (down < stop) & (ins < inputs), 0)
            total = product(left, right, total)
        at = buffer + (group.to(tl.int64) * outputs + outs) * inputs + ins
        inside = (outs < outputs) & (ins < inputs)
        tl.store(at, tl.load(at, inside) + total, inside)


def _multiply(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    groups, depth, width = matrices.shape
    out, rows = x.new_zeros(len(x), width), 16 if len(x) <= 16 * groups else 64
    cols, step = (128, 64) if uses_tensor_cores(x) else (64, 16)
    launch(
        _grouped,
        (len(x) // rows + min(groups, len(x)), blocks(width, cols)),
        *(x, matrices, out, ends, groups, width, depth, matrices.stride(2), matrices.stride(1)),
        GROUPS=padded(groups, 256), ROWS=rows, COLS=cols, DEPTH=step, num_stages=3,
    )  # fmt: skip
    return out


class _TritonGroupedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.weight, ctx.ends = weight, ends
        ctx.save_for_backward(x if weight.requires_grad else None)
        return _multiply(x, weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        grad, d_weight, (groups, outputs, inputs) = grad.contiguous(), None, ctx.weight.shape
        if ctx.needs_input_grad[1]:
            buffer, d_weight = gradient_buffer(ctx.weight)
            side, rows = (128, 32) if uses_tensor_cores(grad) else (64, 16)
            launch(
                _add_gradients,
                (blocks(outputs, side), blocks(inputs, side), groups),
                *(grad, *ctx.saved_tensors, buffer, ctx.ends, outputs, inputs),
                SIDE=side, ROWS=rows, num_warps=8, num_stages=3,
            )  # fmt: skip
        return _multiply(grad, ctx.weight, ctx.ends), d_weight, None


def grouped_linear(x: Tensor, weight: Matrix, ends: Tensor) -> Tensor:
    if not isinstance(weight, Tensor):
        return quantized_linear(x, weight, ends.contiguous())
    return _TritonGroupedLinearFunction.apply(
        x.contiguous(), weight.contiguous(), ends.contiguous()
    )
