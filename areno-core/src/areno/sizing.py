"""Shares the memory that is there between the model, the cache and the activations."""

import math
from dataclasses import dataclass

from areno.config import ArenoConfig
from areno.errors import ArenoError
from areno.learner.learner import Limits
from areno.learner.readouts import LOGITS_PER_CHUNK
from areno.nn.cache import cached_floats_per_token
from areno.nn.decoder import Decoder
from areno.nn.layers import Linear

_FLOAT = 4
# Below this, repeating prompts across micro-batches costs more than recomputing activations.
_SMALLEST_BUDGET = 256


@dataclass(frozen=True)
class Sizes:
    cache_pages: int
    limits: Limits
    training_bytes: int
    available_bytes: int
    checkpoint_bytes: int
    cache_bytes_per_token: int

    def check_training_fits(self) -> None:
        if self.training_bytes > self.available_bytes:
            raise ArenoError(
                f"Training this model takes {self.training_bytes / 1e9:.1f} GB for weights, "
                f"gradients and AdamW, and {self.available_bytes / 1e9:.1f} GB is available. "
                "Use --lora-rank or --adam-8bit, free some memory, or choose a smaller model."
            )


def _moment_bytes(config: ArenoConfig) -> int:
    return 2 * (1 if config.optimizer.adam_8bit else _FLOAT)


def resident_bytes(model: Decoder, config: ArenoConfig) -> int:
    """A rank's weights, and for those that train, the gradient and its share of AdamW's moments."""
    trained = _FLOAT + _moment_bytes(config) / config.replicas
    return int(sum(p.numel() * (_FLOAT + trained * p.requires_grad) for p in model.parameters()))


def plan_sizes(model: Decoder, config: ArenoConfig, available_bytes: int) -> Sizes:
    """`model` may be on the meta device; `available_bytes` is from before loading it."""
    weights = _FLOAT * sum(parameter.numel() for parameter in model.parameters())
    if weights > available_bytes:
        raise ArenoError(
            f"This model's weights take {weights / 1e9:.1f} GB in fp32, and "
            f"{available_bytes / 1e9:.1f} GB is available. Free some memory, or choose a smaller "
            "model."
        )
    runtime, training = config.runtime, resident_bytes(model, config)
    resident = training if training <= available_bytes else weights
    # Half each, because the allocator may keep the activations' memory through a rollout.
    share = (available_bytes - resident) // 2

    per_cached = _FLOAT * cached_floats_per_token(model)
    cache_tokens = runtime.max_cache_tokens or share // per_cached

    # Each projection's input and output, and as much again for what lies between them.
    linears = [module for module in model.layers.modules() if isinstance(module, Linear)]
    per_token = 2 * _FLOAT * sum(sum(linear.weight.shape) for linear in linears)
    fitting = max(0, share - 2 * _FLOAT * LOGITS_PER_CHUNK) // per_token
    recompute_above = {None: fitting, True: 0, False: math.inf}[runtime.activation_checkpointing]
    max_tokens = runtime.micro_batch_tokens or max(fitting, _SMALLEST_BUDGET)
    limits = Limits(max_tokens, recompute_above, fill=runtime.micro_batch_tokens is not None)
    trained = config.tp_size * sum(p.numel() for p in model.parameters() if p.requires_grad)
    pages, saved = (
        -(-cache_tokens // runtime.kv_block_size),
        trained * (_FLOAT + _moment_bytes(config)),
    )
    return Sizes(pages, limits, training, available_bytes, saved, per_cached)
