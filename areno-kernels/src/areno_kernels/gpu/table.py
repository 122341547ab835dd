"""Maps each op's name to its GPU kernel."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from areno.internal import Kernels
from areno_kernels import gradients


def _kernels() -> Kernels:
    if not find_spec("triton"):
        reason = "Triton is not installed, so a GPU runs on plain PyTorch. Install triton."
        return Kernels({}, frozenset(), reason)
    from areno_kernels.gpu import (
        delta,
        experts,
        fla,
        flash,
        graphs,
        head,
        linear,
        low_rank,
        norm,
        optimizer,
        ranking,
        rowwise,
        sampling,
        trial,
    )

    ops: dict[str, Callable[..., Any]] = {
        "embedding": gradients.embedding,
        "linear": linear.linear,
        "add_low_rank": low_rank.add_low_rank,
        "grouped_linear": experts.grouped_linear,
        "rms_norm": norm.rms_norm,
        "add_rms_norm": norm.add_rms_norm,
        "rope": rowwise.rope,
        "swiglu": partial(rowwise.gated, is_gelu=False),
        "geglu": partial(rowwise.gated, is_gelu=True),
        "write_cache": rowwise.write_cache,
        "attention": flash.attention,
        "paged_attention": flash.paged_attention,
        "delta_rule": fla.delta_rule,
        "delta_step": delta.delta_step,
        "head_logits": head.head_logits,
        "head_logprobs": head.head_logprobs,
        "top_mask": ranking.top_mask,
        "sample": sampling.sample,
        "adamw": optimizer.adamw,
    }
    extras = {"flash-attn": "flash_attn", "flash-linear-attention": "fla"}
    found = "; ".join(f"{k} is {'not ' * (not find_spec(v))}installed" for k, v in extras.items())
    dtypes = frozenset({torch.float32, torch.bfloat16, torch.float16})
    summary = f"Triton kernels; {found}."
    return Kernels(ops, dtypes, summary, graphs.CudaGraphs, try_launch=trial.try_launch)


KERNELS = _kernels()
