"""Maps each op's name to its CPU kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from areno.internal import Kernels
from areno_kernels import gradients
from areno_kernels.cpu import (
    attention,
    buffers,
    delta,
    integer,
    linear,
    low_rank,
    native,
    optimizer,
    replay,
    rowwise,
    softmax,
)

_OPS: dict[str, Callable[..., Any]] = {
    "embedding": gradients.embedding,
    "linear": linear.linear,
    "cached_linear": linear.cached_linear,
    "add_low_rank": low_rank.add_low_rank,
    "add_low_rank_by_row": low_rank.add_low_rank_by_row,
    "grouped_linear": linear.grouped_linear,
    "integer_encode": integer.encode,
    "rms_norm": rowwise.rms_norm,
    "rope": rowwise.rope,
    "add_rms_norm": rowwise.add_rms_norm,
    "activate": rowwise.activate,
    "swiglu": partial(rowwise.gated, is_gelu=False),
    "geglu": partial(rowwise.gated, is_gelu=True),
    "write_cache": rowwise.write_cache,
    "paged_attention": attention.paged_attention,
    "attention": attention.attention,
    "delta_rule": delta.delta_rule,
    "delta_step": delta.delta_step,
    "linear_attention": delta.linear_attention,
    "linear_attention_step": delta.linear_attention_step,
    "convolve": delta.convolve,
    "convolve_step": delta.convolve_step,
    "token_logprobs": softmax.token_logprobs,
    "sample": softmax.sample,
    "adamw": optimizer.adamw,
}

buffers.keep_freed_memory()
_DTYPES = frozenset({torch.float32} if native.library else ())
KERNELS = Kernels(
    _OPS if native.library else {},
    _DTYPES,
    native.summary,
    replay.Recordings,
    widens_bf16=bool(native.library),
    multiplies_bf16=bool(native.library and native.library.multiplies_bf16),
    is_batch_invariant=bool(native.library),
)
