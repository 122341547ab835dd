"""A dry run's verdict on a large layout counts what each rank would really hold."""

import json
import re
import shutil
from pathlib import Path

import pytest

from helpers.commands import succeeds

DENSE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
DENSE |= {"num_key_value_heads": 8, "head_dim": 128, "layer_types": None, "max_window_layers": 0}


@pytest.fixture
def plan(project, ckpt):
    def plan(flags, **shape):
        shutil.copytree(ckpt, "big", dirs_exist_ok=True, ignore=lambda *_: ["model.safetensors"])
        config = json.loads((ckpt / "config.json").read_text()) | DENSE | shape
        Path("big/config.json").write_text(json.dumps(config))
        Path("text.jsonl").write_text('{"prompt": "a", "response": "b", "answer": "1"}\n' * 4)
        usual = "--ckpt big --dataset-path text.jsonl --dry-run --plan-gpu-gb 80"
        return succeeds(f"train {usual} {flags}")

    return plan


def test_generation_must_fit_wherever_a_run_generates(plan):
    sft = "--algo sft --world-size 64 --fsdp"
    assert "does not fit" not in plan(sft, num_hidden_layers=200)
    judged = plan(f"{sft} --eval-rows 1 --eval-reward math", num_hidden_layers=200)
    assert "Generation gathers the weights" in judged and "does not fit" in judged


def test_fsdp_is_no_remedy_if_the_gathered_weights_do_not_fit(plan):
    layout = "--world-size 16"
    assert "--fsdp:" in plan(f"--algo sft {layout}", num_hidden_layers=150)
    assert "--fsdp:" not in plan(f"--algo grpo --reward math {layout}", num_hidden_layers=150)


def test_every_rank_of_a_context_holds_the_whole_last_hidden_state(plan):
    text = plan("--algo sft --world-size 64 --fsdp --cp-size 64", num_hidden_layers=32)
    longest = int(re.search(r"a row of ([\d,]+)", text)[1].replace(",", ""))
    assert 80e9 / 8 < longest * 4096 * 2 < 80e9 / 3


def test_fsdp_gains_nothing_from_more_ranks_than_experts(plan):
    shape = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    shape |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 4096}
    few, many = (
        float(re.search(r"Memory: ([\d.]+)", plan(flags, **shape, num_hidden_layers=16))[1])
        for flags in (f"--algo sft --fsdp --world-size {ranks}" for ranks in (8, 64))
    )
    assert many > few
