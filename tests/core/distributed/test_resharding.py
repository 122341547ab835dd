"""A run on several ranks resumes under the same layout, or under another."""

import shutil

import torch
from safetensors.torch import load_file

from helpers import tiny
from helpers.commands import areno as command
from helpers.commands import saved_state, succeeds
from helpers.marks import also_spawned


def weights_of(run):
    return torch.cat(
        [tensor.flatten() for tensor in load_file(f"{run}/final/model.safetensors").values()]
    )


def test_a_run_resumes_under_other_layouts(project, ckpt):
    run = "run recipe.toml --reward-in-process --algo ppo --critic-warmup-steps 0"
    run += " --critic-lr 1e-3 --lr 1e-3 --resume"
    succeeds(f"{run} --max-steps 4 --save-path unbroken")
    for steps, layout in enumerate(["4 --tp-size 2", "1", "2", "3 --rollout-devices 1"], 1):
        succeeds(f"{run} --max-steps {steps} --world-size {layout}")
    start = torch.cat(
        [tensor.flatten() for tensor in load_file(ckpt / "model.safetensors").values()]
    )
    assert tiny.relative_error(weights_of("out") - start, weights_of("unbroken") - start) < 1e-3
    ours, theirs = saved_state("out"), saved_state("unbroken")
    assert all(tiny.relative_error(ours[key], theirs[key]) < 1e-2 for key in theirs)
    assert tiny.oracle("out/final").config.model_type == "qwen3"


@also_spawned
def test_the_same_layout_resumes_to_the_bit_and_8_bit_moments_need_it(project):
    run = (
        "run recipe.toml --reward-in-process --world-size 2 --adam-8bit --save-interval 2 --resume"
    )
    succeeds(f"{run} --max-steps 4")
    unbroken = weights_of("out").clone()
    shutil.rmtree("out/step_000004")
    assert "needs the layout that saved it" in command(f"{run} --max-steps 4 --world-size 1").output
    succeeds(f"{run} --max-steps 4")
    assert torch.equal(weights_of("out"), unbroken)
