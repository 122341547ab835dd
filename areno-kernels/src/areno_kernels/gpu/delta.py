"""A Triton kernel that runs one step of the gated delta rule, in place on the cached states."""

import triton
import triton.language as tl
from torch import Tensor

from areno_kernels.gpu.launch import blocks, launch, padded

_COLS = 32


@triton.jit(do_not_specialize=["heads"], do_not_specialize_on_alignment=["slots"])
def _step(
    q, k, v, log_decay, beta, states, slots, out, heads, keys, values, decays,
    KEYS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Updates one block of columns of a head's state [keys, values].

    The columns do not affect each other, so each block is its own program.
    """
    own = tl.program_id(0)
    rows, cols = tl.arange(0, KEYS)[:, None], tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    is_row, is_col = rows < keys, cols < values
    states += ((tl.load(slots + own // heads) * heads + own % heads) * keys + rows) * values + cols
    key = tl.load(k + own * keys + rows, is_row, 0).to(tl.float32)
    kept = tl.exp(tl.load(log_decay + own * decays + rows % decays, is_row, 0))
    state = tl.load(states, is_row & is_col, 0) * kept
    error = tl.load(v + own * values + cols, is_col, 0) - tl.sum(key * state, 0)[None, :]
    state += key * (tl.load(beta + own) * error)
    tl.store(states, state, is_row & is_col)
    query = tl.load(q + own * keys + rows, is_row, 0).to(tl.float32)
    tl.store(out + own * values + cols, tl.sum(query * state, 0)[None, :], is_col)


def delta_step(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, slots: Tensor
) -> Tensor:
    assert states.is_contiguous() and q.shape[2] == 1
    (_, heads, keys, values), out = states.shape, v.new_empty(v.shape)
    tensors = (x.contiguous() for x in (q, k, v, log_decay, beta, states, slots, out))
    grid, sizes = (len(q) * heads, blocks(values, _COLS)), (heads, keys, values, log_decay.shape[3])
    launch(_step, grid, *tensors, *sizes, KEYS=padded(keys), COLS=_COLS)
    return out
