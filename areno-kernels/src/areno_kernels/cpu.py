"""The CPU's kernels, by op name."""

from collections.abc import Callable
from typing import Any

import torch

from areno.plugin import Kernels
from areno_kernels import attention, buffers, delta, linear, native, optimizer, rowwise, softmax

_OPS: dict[str, Callable[..., Any]] = {
    "embedding": linear.embedding,
    "linear": linear.linear,
    "grouped_linear": linear.grouped_linear,
    "rms_norm": rowwise.rms_norm,
    "rope": rowwise.rope,
    "swiglu": rowwise.swiglu,
    "attention": attention.attention,
    "delta_rule": delta.delta_rule,
    "token_logprobs": softmax.token_logprobs,
    "sample": softmax.sample,
    "adamw": optimizer.adamw,
}

buffers.keep_freed_memory()
KERNELS = Kernels(_OPS if native.library else {}, frozenset({torch.float32}), native.summary)
