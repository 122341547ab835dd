"""LoRA over quantized weights computes what `peft` does over bitsandbytes, on one shared copy."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch

from areno.api import SamplingParams, TrainSequence, grpo_loss_fn
from areno.api.roles import ModelRole
from helpers import tiny
from helpers.adapters import (
    TOKENS,
    assert_same_scores,
    assert_same_scores_and_gradients,
    learn,
    opened,
    peft_adapter,
    scores,
)
from helpers.commands import areno, succeeds
from helpers.marks import slow
from helpers.quantized import ALIGNED, in_bitsandbytes, save_bitsandbytes
from helpers.runs import RUN, logs, tensors

NF4 = {"quantize": "nf4"}


@pytest.fixture(scope="module")
def aligned(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("aligned"), "llama3", **ALIGNED)


@pytest.fixture(params=["aligned", "blocks cross rows"])
def plain(request, aligned, ckpt):
    return aligned if request.param == "aligned" else ckpt


@pytest.mark.parametrize("is_stored", [False, True])
def test_pefts_adapter_gives_its_scores_and_gradients_here(plain, tmp_path, backend, is_stored):
    options = {"bnb_4bit_use_double_quant": is_stored}
    base = save_bitsandbytes(plain, tmp_path / "nf4", **options)
    theirs = peft_adapter(base, tmp_path / "adapter", target_modules="all-linear")
    folder, runtime = (tmp_path / "nf4", {}) if is_stored else (plain, NF4)
    assert_same_scores_and_gradients(folder, theirs, tmp_path / "adapter", runtime=runtime)


def test_our_adapter_loads_in_peft_and_remembers_its_base(aligned, tmp_path):
    with opened(aligned, lora={"rank": 3}, runtime=NF4) as trainer:
        learn(trainer)
        trainer.save_checkpoint(tmp_path)
        assert_same_scores(
            trainer, peft.PeftModel.from_pretrained(in_bitsandbytes(aligned), tmp_path)
        )
        trained = scores(trainer)
    with opened(aligned, lora={"adapter_path": tmp_path}) as trainer:
        assert torch.equal(scores(trainer), trained)
        teacher = shutil.copytree(aligned, tmp_path / "teacher")
        bare = ModelRole("ref", str(aligned), inherits_adapter=False)
        trainer.ensure_roles({"ref": bare, "t": ModelRole("t", str(teacher))})
        assert torch.equal(scores(trainer, "t"), scores(trainer, "ref"))
    with opened(aligned, lora={"adapter_path": tmp_path}, runtime={"quantize": "none"}) as trainer:
        assert_same_scores(trainer, peft.PeftModel.from_pretrained(tiny.oracle(aligned), tmp_path))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "pairs"])
@pytest.mark.parametrize("name", ["dense", "qwen3-moe"])
def test_the_sampler_and_the_trainer_agree_to_the_bit(request, aligned, family, name, dtype):
    if dtype == "pairs":
        dtype = request.getfixturevalue("bf16_products") and "bfloat16"
    lora, runtime = {"rank": 2, "target_modules": ["all-linear"]}, NF4 | {"dtype": dtype}
    with opened(
        aligned if name == "dense" else family(name), lora=lora, runtime=runtime
    ) as trainer:
        for count in (1, 3, 12):
            params = SamplingParams(max_new_tokens=6, seed=count)
            (result,) = trainer.rollout_token_batch([TOKENS], count, params)
            rows = [TrainSequence.from_rollout(TOKENS, each, 1) for each in result.sequences]
            fresh = trainer.score_logprobs("actor", rows)
            assert [each[len(TOKENS) :] for each in fresh] == [
                each.resp_logprobs for each in result.sequences
            ]
            metrics = trainer.train(rows, grpo_loss_fn)
            assert metrics["logprob_gap_max"] == 0 < metrics["grad_norm"]


@pytest.mark.parametrize(
    "name", ["qwen3-moe", *map(slow, ("qwen3.5-moe-text", "gemma4-text", "ling3", "minicpm"))]
)
def test_in_any_family_a_merge_scores_as_the_adapter_did(family, tmp_path, name):
    lora = {"rank": 2, "target_modules": ["all-linear"]}
    with opened(family(name), lora=lora, runtime=NF4) as trainer:
        start = scores(trainer)
        learn(trainer)
        trainer.save_checkpoint(tmp_path / "adapter")
        trained = scores(trainer)
    succeeds(f"export {tmp_path}/adapter {tmp_path}/merged --merge")
    with opened(tmp_path / "merged") as merged, opened(family(name)) as unquantized:
        assert tiny.relative_error(scores(merged), trained) < 1e-5
        assert 1e-4 < tiny.relative_error(scores(unquantized), start) < 0.2


@pytest.mark.parametrize("name", ["aligned", "blocks cross shards", "qwen3-moe"])
def test_tensor_parallel_ranks_hold_the_same_quantized_model(aligned, ckpt, family, name):
    folder = family(name) if "moe" in name else aligned if name == "aligned" else ckpt
    found, lora = [], {"rank": 2, "target_modules": ["all-linear"]}
    for ranks in (1, 2):
        with opened(folder, ranks, lora=lora, runtime=NF4) as trainer:
            found.append((learn(trainer, steps=2)["grad_norm"], scores(trainer)))
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-4)
    assert tiny.relative_error(found[1][1], found[0][1]) < 1e-4


def test_a_frozen_role_is_quantized_beside_a_model_that_trains_in_full(aligned):
    with opened(aligned, runtime=NF4) as trainer:
        trainer.ensure_roles({"ref": ModelRole("ref", str(aligned))})
        assert_same_scores(trainer, tiny.oracle(aligned))
        expected = tiny.oracle_logprobs(in_bitsandbytes(aligned), TOKENS)
        assert tiny.relative_error(scores(trainer, "ref"), expected) < 1e-5


def test_a_quantized_checkpoint_trains_in_full_and_is_saved_plain(aligned, tmp_path):
    theirs = save_bitsandbytes(aligned, tmp_path / "nf4")
    with opened(tmp_path / "nf4") as trainer:
        assert_same_scores(trainer, theirs)
        learn(trainer)
        trainer.save_checkpoint(tmp_path / "saved")
        assert_same_scores(trainer, tiny.oracle(tmp_path / "saved"))
    assert "quantization_config" not in json.loads((tmp_path / "saved/config.json").read_text())


def test_a_run_resumes_to_the_bit_and_only_in_its_own_format(project):
    run = f"{RUN} --lora-rank 2 --save-interval 2 --resume --max-steps 4"
    assert "over nf4 weights" in succeeds(f"{run} --quantize nf4")
    unbroken = tensors("out"), logs("out")
    shutil.rmtree("out/step_000004")
    assert "quantize" in (refused := areno(f"{run} --quantize none")).output and refused.exit_code
    succeeds(f"{run} --quantize nf4")
    assert (tensors("out"), logs("out")) == unbroken


def test_a_merge_says_which_base_it_used(project, ckpt):
    succeeds(f"{RUN} --lora-rank 2 --max-steps 2 --quantize nf4")
    for flags, words, base in (
        ("", "quantized to nf4 and dequantized", in_bitsandbytes(ckpt)),
        ("--quantize none", "and not the nf4 ones that it was trained on", tiny.oracle(ckpt)),
    ):
        assert words in succeeds(f"export out/final merged --merge {flags}")
        expected = tiny.oracle_logprobs(peft.PeftModel.from_pretrained(base, "out/final"), TOKENS)
        found = tiny.oracle_logprobs(tiny.oracle("merged"), TOKENS)
        assert tiny.relative_error(found, expected) < 1e-5


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--quantize nf4", "this run loads none. Add --lora-rank"),
        ("--quantize int3 --lora-rank 2", "nf4"),
        ("--quantize nf4 --lora-rank 2 --lora-modules-to-save down_proj", "is quantized"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_loading(project, no_weights, flags, words):
    result = areno(f"{RUN} {flags}")
    assert result.exit_code and words in result.output and not Path("out/final").exists()
