"""Training in bfloat16 stays near to training in fp32."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

from areno.api import (
    SamplingParams,
    TrainSequence,
    grpo_loss_fn,
)
from areno.base.records import read_settings
from areno.learner.optimizer import LossScale
from areno.ops.dispatch import kernels_for
from helpers import families, tiny
from helpers.commands import areno, lines, saved_state, succeeds
from helpers.marks import slow
from helpers.trainers import opened


@pytest.mark.parametrize("offload", ["none", slow("cpu")])
def test_small_updates_survive_bf16_and_checkpoints(ckpt, tmp_path, offload):
    for block in range(10):
        with opened(ckpt, optimizer={"lr": 1e-5, "state_offload": offload}) as trainer:
            driver = trainer._driver
            weight = driver.local.model.layers[0].mlp.down.weight
            if block:
                driver.restore(tmp_path / str(block - 1))
            else:
                weight.data.fill_(1)
            for _ in range(100):
                weight.grad = torch.ones_like(weight, dtype=torch.float32)
                driver.local.learners["actor"].optimizer.step()
            driver.save(tmp_path / str(block))
            driver.save_state(tmp_path / str(block))
    # 100 steps are less than half the gap below 1 in bf16, so only the masters carry them over.
    assert tiny.oracle(tmp_path / "0").model.layers[0].mlp.down_proj.weight.eq(1).all()
    rounded = tiny.oracle(tmp_path / "9").model.layers[0].mlp.down_proj.weight
    assert rounded.eq(torch.tensor(0.99).bfloat16().float()).all()
    with opened(ckpt, dtype="float32") as trainer:
        trainer._driver.restore(tmp_path / "9")
        exact = trainer._driver.local.model.layers[0].mlp.down.weight
        assert (exact - 0.99).abs().max() < 2e-5


def test_the_loss_scale_is_saved_for_a_resume(ckpt, tmp_path):
    with opened(ckpt) as trainer:
        driver, optimizer = trainer._driver, trainer._driver.local.learners["actor"].optimizer
        for folder, scale in (("bf16", None), ("fp16", LossScale(8.0, 3))):
            optimizer.loss_scale = scale
            driver.save(tmp_path / folder)
            driver.save_state(tmp_path / folder)
        for folder, expected in (("bf16", LossScale()), ("fp16", LossScale(8.0, 3))):
            driver.restore(tmp_path / folder)
            assert optimizer.loss_scale == expected


def test_saving_the_masters_and_moments_copies_none_of_them(ckpt, tmp_path):
    with opened(ckpt) as trainer, torch.profiler.profile(profile_memory=True) as profile:
        trainer._driver.save_state(tmp_path)
    assert (tmp_path / "resume" / "rank_0_0.safetensors").exists()
    assert "aten::clone" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.5-moe", "gemma4-text", "ling3-other"])
@pytest.mark.parametrize("backend", ["kernels", "reference"], indirect=True)
def test_in_bf16_every_kind_of_layer_is_as_near_to_fp32_as_in_transformers(
    family, name, backend, bf16_products
):
    folder, dtypes = family(name, True), set()
    with opened(folder) as trainer:
        for layer in trainer._driver.local.model.layers:
            layer.register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
        params = SamplingParams(max_new_tokens=16, ignore_eos=True)
        (result,) = trainer.rollout_token_batch([[*range(300, 320)]], 16, params)
        rows = [TrainSequence.from_rollout(result.prompt_tokens, s, 1) for s in result.sequences]
        scored = torch.tensor(trainer.score_logprobs("actor", rows))[:, 20:]
        assert trainer.train(rows, grpo_loss_fn)["grad_norm"] > 0
    assert dtypes == {torch.float32 if backend == "kernels" else torch.bfloat16}

    def theirs(dtype):
        model = getattr(transformers, families.FAMILIES[name][0]).from_pretrained(
            folder, dtype=dtype, experts_implementation="eager"
        )
        tokens = torch.tensor([row.tokens for row in rows])
        logprobs = model(tokens).logits[:, 19:-1].float().log_softmax(2)
        return logprobs.gather(2, tokens[:, 20:, None])[..., 0]

    exact = theirs(torch.float32)
    usual = (theirs(torch.bfloat16) - exact).abs().median()
    for ours in (torch.tensor([row.logprobs[20:] for row in rows]), scored):
        assert 0 < (ours - exact).abs().median() < 1.5 * usual


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.parametrize("name", ["qwen2", "qwen3-moe"])
def test_in_bf16_the_sampler_and_the_trainer_agree_to_the_bit(
    checkpoints, family, name, lora, bf16_products, monkeypatch
):
    folder = family(name) if "moe" in name else checkpoints(name)
    params = SamplingParams(max_new_tokens=12, ignore_eos=True, seed=0)
    with opened(folder, lora=lora, runtime={"activation_checkpointing": True}) as trainer:
        assert trainer._driver.local.model.head_weight.dtype == torch.bfloat16
        for samples in (1, 20):  # these take different kernels, and the second has new weights
            (result,) = trainer.rollout_token_batch([[*range(5, 25)]], samples, params)
            prompt = result.prompt_tokens
            rows = [TrainSequence.from_rollout(prompt, each, 1) for each in result.sequences]
            metrics = trainer.train(rows, grpo_loss_fn, mini_bs=None)
            assert metrics["logprob_gap_max"] == 0 and metrics["grad_norm"] > 0
        paired = trainer.score_logprobs("actor", rows)
        monkeypatch.setattr(bf16_products, "multiplies_bf16", False)
        assert trainer.score_logprobs("actor", rows) != paired


def test_a_frozen_base_in_fp32_never_multiplies_in_bf16(ckpt, tmp_path, bf16_products, monkeypatch):
    tiny.oracle(ckpt).bfloat16().save_pretrained(tmp_path)
    with opened(tmp_path, dtype="float32", lora={"rank": 2}) as trainer:
        assert trainer._driver.local.model.head_weight.dtype == torch.bfloat16
        scores = trainer.score_logprobs("actor", [[*range(5, 25)]])
        monkeypatch.setattr(bf16_products, "multiplies_bf16", False)
        assert trainer.score_logprobs("actor", [[*range(5, 25)]]) == scores


@pytest.mark.parametrize(
    ("dtype", "has_instructions", "chosen"),
    [("auto", True, "bfloat16"), ("auto", False, "float32"), ("float32", True, "float32")],
)
def test_auto_is_the_fastest_that_the_processor_has(
    project, monkeypatch, dtype, has_instructions, chosen
):
    kernels = replace(kernels_for("cpu"), multiplies_bf16=has_instructions)
    monkeypatch.setattr("areno_kernels.cpu.table.KERNELS", kernels)
    monkeypatch.delenv("ARENO_CPU_FLOAT32")
    output = succeeds(f"run recipe.toml --max-steps 1 --reward-in-process --dtype {dtype}")
    assert f"on cpu in {chosen}" in output
    assert read_settings(project / "out/config.json")["dtype"] == chosen


def test_a_run_in_bf16_resumes_on_other_ranks_and_in_fp32(project):
    run = "run recipe.toml --algo ppo --critic-warmup-steps 0 --reward-in-process"
    assert "on cpu in bfloat16" in succeeds(f"{run} --dtype bfloat16 --max-steps 1 --world-size 2")
    name = "actor.layers.0.mlp.down.weight.0.weight"
    model = transformers.AutoModelForCausalLM.from_pretrained("out/final")
    weight, master = model.model.layers[0].mlp.down_proj.weight, saved_state("out")[name]
    assert weight.dtype == torch.bfloat16 and torch.equal(master.bfloat16(), weight)
    assert not torch.equal(master, weight.float())
    succeeds(f"{run} --resume --max-steps 2 --lr 0 --dtype float32")
    assert torch.equal(tiny.oracle("out/final").model.layers[0].mlp.down_proj.weight, master)
    succeeds(f"{run} --resume --max-steps 3 --dtype bfloat16")
    assert [line["step"] for line in lines("out/metrics.jsonl")] == [1, 2, 3]
    assert json.loads((project / "out/final/config.json").read_text())["dtype"] == "bfloat16"


def test_a_gpu_that_is_not_there_is_refused(project, no_weights):
    assert "Use --device cpu" in areno("run recipe.toml --device cuda").output


def test_flash_attention_on_a_cpu_is_not_dropped_in_silence(ckpt, caplog):
    with opened(ckpt, runtime={"attn_backend": "flash"}):
        assert caplog.messages == ["Attention runs without flash-attn: it needs a GPU."]
