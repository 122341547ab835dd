"""Each kind of algorithm and of model trains on one null GPU, through the command line."""

import pytest

from helpers.commands import write_rows
from helpers.pictures import noise
from null_gpu.flags import PAIRS, RL, SAMPLES, TWO_STEPS


def test_the_default_algorithm_saves_resumes_and_exports(gpu, model):
    line = f"--ckpt {model('dense')} {RL} --top-p 0.9 --save-path out --resume"
    assert gpu.train(line, steps=[1, 2]).count("replay")
    gpu.train(f"{line} --max-steps 3", steps=[3])
    gpu.areno("export out exported")
    assert any((gpu.folder / "exported").glob("*.safetensors"))


def test_a_reward_model_trains_and_then_scores_for_ppo(gpu, model):
    gpu.train(f"--ckpt {model('dense')} --algo reward_model {PAIRS} --save-path scorer")
    flags = "--reward-ckpt scorer --critic-warmup-steps 1 --adam-8bit --optimizer-state-offload cpu"
    gpu.train(f"--ckpt {model('dense')} --algo ppo {RL} {flags}")


def test_dpo_trains_lora_over_nf4_and_the_adapter_merges(gpu, model):
    flags = "--lora-rank 16 --quantize nf4 --save-path out"
    gpu.train(f"--ckpt {model('dense')} --algo dpo {PAIRS} {flags}")
    gpu.areno("export out merged --merge")
    assert any((gpu.folder / "merged").glob("model*.safetensors"))


def test_kto_trains_a_mixture_of_experts(gpu, model):
    flags = "--dataset-path labelled.jsonl --router-aux-loss-coef 0.01"
    gpu.train(f"--ckpt {model('moe')} --algo kto {TWO_STEPS} {flags}")


def test_a_recurrent_model_distils_a_fallback_model(gpu, model):
    teacher = f"--teacher-ckpt {model('fallback')} --teacher-top-k 8"
    line = f"--ckpt {model('recurrent')} --algo distill {TWO_STEPS} {SAMPLES} {teacher}"
    assert gpu.train(line).count("replay")


def test_grpo_trains_a_fallback_model(gpu, model):
    flags = "--entropy-coef 0.01 --activation-checkpointing"
    gpu.train(f"--ckpt {model('fallback')} --algo grpo {RL} {flags}")


@pytest.fixture
def pictures(tmp_path):
    noise(0).save(tmp_path / "picture.png")
    row = {"image": "picture.png", "response": "noise"}
    write_rows(tmp_path / "pictures.jsonl", [row | {"prompt": f"What is {n}?"} for n in range(8)])
    return "--dataset-path pictures.jsonl"


def test_sft_trains_a_fallback_models_vision_tower(gpu, model, pictures):
    flags = f"--algo sft {TWO_STEPS} {pictures} --unfreeze-mm-tower"
    gpu.train(f"--ckpt {model('fallback-vision')} {flags}")


def test_a_native_vision_model_with_a_sliding_window_samples_and_trains(machine, model, pictures):
    flags = f"--algo rloo {RL} {pictures}"
    assert machine("H100").train(f"--ckpt {model('vision')} {flags}").count("replay")
