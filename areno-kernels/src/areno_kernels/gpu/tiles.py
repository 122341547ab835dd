"""The constants and tile-level functions that the Triton kernels share."""

import math

import triton
import triton.language as tl

LOG2_E, LN_2 = math.log2(math.e), tl.constexpr(math.log(2))
# LOWEST is finite, so that a row which has seen no key yet gives no NaN.
LOWEST = tl.constexpr(-1e30)
NO_WINDOW = 1 << 30


@triton.jit
def product(a, b, total):
    """Returns `total + a @ b`. fp32 inputs keep full precision, unlike Triton's default TF32."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)


@triton.jit
def load_rows(tensor, rows, is_real, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Loads `rows` of `tensor` [..., DIM] as a tile [rows, WIDTH], with zeros for padding."""
    cols = tl.arange(0, WIDTH)[None, :]
    inside = is_real[:, None] & (cols < DIM)
    return tl.load(tensor + rows.to(tl.int64)[:, None] * DIM + cols, inside, 0)


@triton.jit
def store_rows(tensor, rows, is_real, values, DIM: tl.constexpr, WIDTH: tl.constexpr):
    cols = tl.arange(0, WIDTH)[None, :]
    tl.store(
        tensor + rows.to(tl.int64)[:, None] * DIM + cols, values, is_real[:, None] & (cols < DIM)
    )


@triton.jit
def product_in_steps(a, a_rows, a_is_real, b, b_rows, b_is_real, DIM: tl.constexpr):
    """Returns `a[a_rows] @ b[b_rows].T`, and loads only a few columns of each at a time."""
    total = tl.zeros((a_rows.shape[0], b_rows.shape[0]), tl.float32)
    for done in range(0, DIM, 32):
        cols = done + tl.arange(0, 32)[None, :]
        left = tl.load(
            a + a_rows.to(tl.int64)[:, None] * DIM + cols, a_is_real[:, None] & (cols < DIM), 0
        )
        right = tl.load(
            b + b_rows.to(tl.int64)[:, None] * DIM + cols, b_is_real[:, None] & (cols < DIM), 0
        )
        total = product(left, tl.trans(right), total)
    return total


@triton.jit
def soft_capped(x, cap):
    """Returns `cap * tanh(x / cap)`, or `x` if `cap` is None."""
    if cap is not None:
        x = cap * (2 * tl.sigmoid(2 * x / cap) - 1)
    return x


@triton.jit
def through_cap(grads, capped, cap):
    """Returns the gradient of `soft_capped`'s input, given its output and that one's gradient."""
    if cap is not None:
        grads *= 1 - (capped / cap) * (capped / cap)
    return grads


@triton.jit
def softmax_start(sinks, heads, is_real):
    """Returns an online softmax's first maximum and denominator, which count each head's sink."""
    top, mass = tl.full(heads.shape, LOWEST, tl.float32), tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        top = tl.where(is_real, tl.load(sinks + heads, is_real, 0).to(tl.float32) / LN_2, top)
        mass = tl.where(is_real, 1.0, mass)
    return top, mass


@triton.jit
def absorb(q, k, v, is_seen, scale, cap, top, mass, mixed):
    """Adds one block of keys to an online softmax, whose scores are in base 2.

    Returns the new running maximum, denominator and weighted sum of values.
    """
    scores = soft_capped(product(q, tl.trans(k), None) * scale, cap)
    scores = tl.where(is_seen, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    mixed = product(weights.to(v.dtype), v, mixed * fade[:, None])
    return new_top, mass * fade + tl.sum(weights, 1), mixed


@triton.jit
def group_of_tile(ends, groups, tile, GROUPS: tl.constexpr, ROWS: tl.constexpr):
    """Returns a tile's group, its first row and the group's end, where each group of rows has its
    own tiles. A grid has enough tiles for any group sizes, and a spare one gets no rows."""
    own = tl.arange(0, GROUPS)
    stops = tl.load(ends + own, own < groups, 0).to(tl.int32)
    starts = tl.load(ends + own - 1, (own > 0) & (own < groups), 0).to(tl.int32)
    tiles = (stops - starts + ROWS - 1) // ROWS
    group = tl.sum((tl.cumsum(tiles, 0) <= tile).to(tl.int32), 0)
    skipped = tl.sum(tl.where(own < group, tiles, 0), 0)
    first = tl.sum(tl.where(own == group, starts, 0), 0) + (tile - skipped) * ROWS
    return group, first, tl.sum(tl.where(own == group, stops, 0), 0)


@triton.jit
def matrix_tile(
    a, rows, is_row, b, cols, is_col, depth, col_stride, depth_stride, DEPTH: tl.constexpr
):  # fmt: skip
    """Returns `a[rows, :depth] @ b[:depth, cols]` in fp32. The rows of `a` are contiguous."""
    steps = tl.arange(0, DEPTH)
    a += rows.to(tl.int64)[:, None] * depth + steps[None, :]
    b += cols.to(tl.int64)[None, :] * col_stride + steps[:, None] * depth_stride
    total = tl.zeros((rows.shape[0], cols.shape[0]), tl.float32)
    for done in range(0, depth, DEPTH):
        left = tl.load(a, is_row[:, None] & (steps[None, :] < depth - done), 0)
        right = tl.load(b, is_col[None, :] & (steps[:, None] < depth - done), 0)
        total = product(left, right, total)
        a += DEPTH
        b += DEPTH * depth_stride
    return total
