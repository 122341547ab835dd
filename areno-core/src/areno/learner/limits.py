"""Limits on a micro-batch's size, and what to do when one runs out of memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from areno.batch.forest import merge
from areno.learner.targets import Targets

# Past this many tokens the matmuls get no faster, and activations only cost memory.
CPU_TOKENS, GPU_TOKENS = 640, 16384
# A recurrent layer saves a state for each segment. Estimates of memory spread it over this many.
SEGMENT_TOKENS = 16


@dataclass(frozen=True)
class MicroBatchLimits:
    """Limits on one micro-batch, in forest tokens, so a shared prefix counts once."""

    max_tokens: int
    recompute_above: float
    fill: bool = False  # use all of `max_tokens`, even where less is as fast
    efficient_tokens: int = CPU_TOKENS
    # Recomputation is cheap when every matmul output is cached, so it starts at fewer tokens.
    recompute_cached_above: float = math.inf
    # Only a GPU has these three. A row that is longer than the first sends its layers' inputs to
    # the host. A prefix that is longer than the second has no room for its states' gradients, so
    # its rows share one pass, up to the third.
    offload_above: float = math.inf
    longest_trunk: float = math.inf
    longest_pass: float = math.inf

    def recomputes(self, tokens: int, is_cached: bool) -> bool:
        return tokens > self.recompute_above or (is_cached and tokens > self.recompute_cached_above)

    def with_recorded_budget(self, max_tokens: int) -> "MicroBatchLimits":
        """Returns these limits with a checkpoint's `max_tokens`, unless the user has set one."""
        return self if self.fill else replace(self, max_tokens=max_tokens)

    def budget(self, prefix: int = 0) -> int:
        """Returns how many tokens a micro-batch may add to a prefix that stays in memory."""
        # A prefix that is over the limit by itself is recomputed, and then holds little.
        room = self.max_tokens - prefix if prefix < self.max_tokens else -(-self.max_tokens // 2)
        return max(1, room if self.fill else min(room, self.efficient_tokens))


class MicroBatchTooLarge(Exception):
    """A micro-batch did not fit the GPU's memory."""

    def __init__(self, rows: Sequence[Targets], is_divisible: bool) -> None:
        self.rows, self.is_divisible = len(rows), is_divisible
        self.tokens = len(merge([tokens for row in rows for tokens, _ in row.contexts])[0])

    def remedy(self, limits: MicroBatchLimits) -> MicroBatchLimits | None:
        if self.is_divisible:
            if self.tokens > limits.longest_trunk:
                limits = replace(limits, longest_pass=self.tokens - 1)
            return replace(limits, max_tokens=min(limits.max_tokens, self.tokens) // 2)
        if self.tokens <= limits.recompute_above < math.inf:
            return replace(limits, recompute_above=self.tokens - 1)
        if limits.recompute_above < self.tokens <= limits.offload_above < math.inf:
            return replace(limits, offload_above=self.tokens - 1)
        return None

    def advice(self, limits: MicroBatchLimits) -> str:
        if self.is_divisible:
            change = f"Set --micro-batch-tokens {self.tokens // 2}"
        elif self.tokens <= limits.recompute_above:
            change = "Give --activation-checkpointing"
        elif self.rows > 2:
            change = "Lower --mini-bs"
        else:
            change = "Lower --max-new-tokens or --max-context-len"
        return (
            f"A micro-batch of {self.tokens} tokens does not fit. {change}, or make room with "
            "--lora-rank, --adam-8bit or --optimizer-state-offload cpu."
        )


@contextmanager
def catching_oom(rows: Sequence[Targets], is_divisible: bool) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MicroBatchTooLarge(rows, is_divisible) from error
