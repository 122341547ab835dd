"""The sizes of the cache and of micro-batches follow the available memory."""

import math
import re

import pytest
import torch
import transformers

from areno.api import (
    ArenoConfig,
    ArenoError,
)
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.hardware.device import Placement
from areno.trainer.memory_plan import plan_memory
from areno.trainer.roles import plan_worker
from helpers.commands import areno
from helpers.runs import RUN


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


def test_qlora_of_an_8b_model_holds_32k_tokens_in_24_gb(tmp_path, monkeypatch):
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"])
    config.save_pretrained(tmp_path)
    monkeypatch.setattr("areno.hardware.device.choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr("areno.hardware.device._choose_dtype", lambda *_: torch.bfloat16)
    plans = [
        plan_worker(Source(tmp_path), ArenoConfig(lora={"rank": 16}, runtime=each), int(23e9))
        for each in ({"quantize": "nf4"}, {})
    ]
    assert [plan.longest_row > 32_768 < plan.cache_tokens for plan in plans] == [True, False]
    # 7 billion values of 4.5 bits, two tables of 16-bit embeddings, and 42 million that train.
    assert plans[0].training_bytes == pytest.approx(3.93e9 + 2.10e9 + 18 * 42e6, rel=0.01)
    assert plans[0].limits.offload_above < 32_768


def test_a_model_that_does_not_fit_is_given_settings_that_do(project, smollm, monkeypatch):
    def started(flags, gb):
        monkeypatch.setattr("areno.trainer.memory_plan.available_bytes", lambda: int(gb * 1e9))
        return areno(f"{RUN} --ckpt {smollm} {flags}").output

    listed = dict(re.findall(r"\n  (--.*): ([\d.]+) GB", started("", 2.0)))
    quantized = [f"--lora-rank 16 --quantize {name}" for name in ("int8", "int4", "nf4")]
    assert [*listed] == ["--adam-8bit", "--lora-rank 16", *quantized]
    assert [*listed.values()] == sorted(listed.values(), reverse=True)
    for flags, gb in listed.items():
        assert "does not fit" not in started(f"{flags} --dry-run", float(gb) + 0.005)
    assert "--adam-8bit" not in started("--dry-run", 1.2)
    assert "no --lora-modules-to-save:" in started(
        "--lora-rank 8 --lora-modules-to-save lm_head --dry-run", 1.0
    )
    assert "Even --lora-rank 16 --quantize nf4 takes" in started("", 0.1)


def test_the_longest_row_is_the_one_whose_predicted_peak_nearly_fills_the_memory(smollm):
    plan = plan_memory(build_skeleton(Source(smollm)), ArenoConfig(), int(6e9))
    peak = plan.working_bytes(0, plan.longest_row, plan.longest_row)
    assert 0.8 < peak / (6e9 - plan.training_bytes) < 0.95
