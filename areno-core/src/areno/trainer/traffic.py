"""This module works out the bytes that a rank sends in a step, with ring collectives."""

from areno.base.config import ArenoConfig
from areno.nn.cache import bytes_in_a_slot
from areno.nn.model import Model
from areno.nn.storage import shardable_matrices
from areno.trainer.memory_plan import MemoryPlan

_GRADIENT_BYTES = 4


def bytes_sent(
    model: Model,
    config: ArenoConfig,
    plan: MemoryPlan,
    tokens: int,
    longest_row: int,
    samples: bool,
) -> dict[str, int]:
    """Returns the bytes by purpose, for one update in which each replica has `tokens`."""
    size = min(tokens, max(plan.limits.budget(), longest_row))
    micro_batches, passes = -(-tokens // size), 2 + plan.limits.recomputes(size, False)
    outer, *layers = shardable_matrices(model) if config.shards_weights else [[]]
    per_layer, sharded = {p for unit in layers for p in unit}, {*outer}.union(*layers)
    gathers = samples and not config.rollout_devices
    weights = 0
    for p in model.parameters():
        gradient = p.requires_grad * _GRADIENT_BYTES * p.numel()
        if p in per_layer:  # gathered on the way forward and on the way back
            weights += micro_batches * (2 * p.nbytes + gradient) + gathers * p.nbytes
        elif p in sharded or p.requires_grad:
            weights += p.nbytes + gradient + (gathers and p in sharded) * p.nbytes

    dtype, own_tokens = model.placement.activation_dtype, tokens / config.cp_size
    hidden = len(model.layers) * model.config.hidden_size * dtype.itemsize
    # A layer has two all-reduces, of two ring passes each. It exchanges q, k, v and its output.
    reduced = 4 * hidden * (passes + gathers) * own_tokens
    keys = bytes_in_a_slot(model, "tokens", dtype) + bytes_in_a_slot(model, "window", dtype)
    exchanged = (2 * hidden / config.tp_size + keys) * passes * own_tokens
    by_purpose = {
        "weights and gradients": (weights, config.copies),
        "tensor parallelism": (reduced, config.tp_size),
        "context parallelism": (exchanged, config.cp_size),
    }
    return {
        name: int(n * (ranks - 1) / ranks) for name, (n, ranks) in by_purpose.items() if ranks > 1
    }
