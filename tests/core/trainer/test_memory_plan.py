"""The sizes of the cache and of micro-batches follow the available memory."""

import math

import pytest
import torch

from areno.api import (
    ArenoConfig,
    ArenoError,
)
from areno.base.device import Placement
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.trainer.memory_plan import plan_memory


def test_sizes_follow_the_memory(smollm):
    model = build_skeleton(Source(smollm))
    roomy, tight = (plan_memory(model, ArenoConfig(), int(gb * 1e9)) for gb in (24, 2.6))
    assert roomy.cache_pages > 20 * tight.cache_pages > 0
    assert roomy.limits.budget(100) < roomy.limits.recompute_above
    assert tight.limits.budget(100) > tight.limits.recompute_above
    forced = plan_memory(
        model, ArenoConfig(runtime={"activation_checkpointing": False}), int(2.6e9)
    )
    assert forced.limits.recompute_above == math.inf
    with pytest.raises(ArenoError, match=r"takes 2\.2 GB"):
        plan_memory(model, ArenoConfig(), int(1e9)).check_training_fits()


def test_on_a_gpu_the_cache_and_training_take_turns_with_the_memory(smollm):
    placement = Placement(torch.device("cuda"), torch.bfloat16)
    model, spare = build_skeleton(Source(smollm), placement=placement), 24e9 - 18 * 134.5e6
    sizes = plan_memory(model, ArenoConfig(), int(24e9))
    assert sizes.training_bytes == pytest.approx(24e9 - spare, rel=1e-3)
    assert sizes.cache_bytes_per_token == 30 * 2 * 3 * 64 * 2
    assert 0.7 * spare < sizes.cache_pages * 16 * sizes.cache_bytes_per_token < spare
    away = plan_memory(model, ArenoConfig(optimizer={"state_offload": "cpu"}), int(24e9))
    assert away.training_bytes == pytest.approx(6 * 134.5e6, rel=1e-3)
