"""Estimates the memory that autograd keeps for each token of a micro-batch."""

import torch
from torch import nn

from areno.learner.limits import SEGMENT_TOKENS
from areno.nn.cache import bytes_in_a_slot, mixers
from areno.nn.experts import ExpertBank
from areno.nn.layers import Linear
from areno.nn.lora import LowRank
from areno.nn.model import Model


def saved_bytes_per_token(model: Model, recompute: bool) -> int:
    """With `recompute`, each layer keeps its input, and one layer at a time keeps the rest."""
    dtype = model.placement.activation_dtype
    has_cpu_kernels = model.placement.widens  # no others widen weights
    layers = [_saved_bytes(layer, dtype, has_cpu_kernels) for layer in model.layers]
    hidden = model.config.hidden_size * dtype.itemsize
    # The backward pass of a layer needs about as much again for gradients.
    working = max(layers) + 3 * hidden
    return working + (len(layers) * hidden + max(layers) if recompute else sum(layers))


def offloaded_bytes_per_token(model: Model) -> int:
    """Returns what stays on the device once the recomputed layers' inputs are on the host."""
    hidden = model.config.hidden_size * model.placement.activation_dtype.itemsize
    return saved_bytes_per_token(model, recompute=True) - (len(model.layers) - 1) * hidden


def _saved_bytes(layer: nn.Module, dtype: torch.dtype, has_cpu_kernels: bool) -> int:
    modules = [*layer.modules()]
    outputs, inputs = (
        sum(m.weight.shape[side] for m in modules if isinstance(m, Linear)) for side in (0, 1)
    )
    ranks = sum(module.rank for module in modules if isinstance(module, LowRank))
    exactly = getattr(layer, "saved_values", None)
    if exactly and (others := exactly(inputs, has_cpu_kernels)) is not None:
        return dtype.itemsize * (outputs + others + ranks)
    # Any other layer is taken to keep as much again between its projections.
    experts = (module for module in modules if isinstance(module, ExpertBank))
    routed = sum(3 * each.top_k * sum(each.down_proj.shape[1:]) for each in experts)
    # A chunk of a recurrent layer keeps its state and its decays. The C++ scan keeps only the state
    # that a segment starts from.
    states = bytes_in_a_slot(layer, "states", dtype) // (SEGMENT_TOKENS if has_cpu_kernels else 2)
    # A scan saves queries and keys for every head, even where the heads share them.
    matrices = (s for m in mixers(layer) if m.is_recurrent for s in m.cached_shapes if len(s) == 3)
    scanned = sum(2 * heads * keys for heads, keys, _ in matrices)
    return 2 * dtype.itemsize * (outputs + inputs + routed + ranks + scanned) + states
