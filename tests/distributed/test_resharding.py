"""A run on several ranks resumes under the same layout, or under another."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from areno import Trainer
from areno.api import ArenoConfig, SamplingParams, TrainSequence, sft_loss_fn
from areno.checkpoint import export
from areno.nn.weight_sharding import held_rows
from helpers import tiny
from helpers.commands import saved_state, succeeds
from helpers.marks import also_spawned, slow


def weights_of(run):
    return torch.cat(
        [tensor.flatten() for tensor in load_file(f"{run}/final/model.safetensors").values()]
    )


@pytest.mark.parametrize(
    "layouts",
    [
        ["4 --tp-size 2", "2 --fsdp", "1", "3 --rollout-devices 1 --fsdp"],
        slow(
            [
                "3 --fsdp",
                "2",
                "4 --fsdp --cp-size 2",
                "4 --fsdp --tp-size 2",
                "3 --rollout-devices 1",
            ]
        ),
    ],
)
def test_a_run_resumes_under_other_layouts(project, ckpt, layouts):
    run = "run recipe.toml --reward-in-process --algo ppo --critic-warmup-steps 0"
    run += " --critic-lr 1e-3 --lr 1e-3 --batch-size 4 --resume"
    succeeds(f"{run} --max-steps {len(layouts)} --save-path unbroken")
    for steps, layout in enumerate(layouts, 1):
        succeeds(f"{run} --max-steps {steps} --world-size {layout}")
    start = torch.cat(
        [tensor.flatten() for tensor in load_file(ckpt / "model.safetensors").values()]
    )
    assert tiny.relative_error(weights_of("out") - start, weights_of("unbroken") - start) < 1e-3
    ours, theirs = saved_state("out"), saved_state("unbroken")
    assert all(tiny.relative_error(ours[key], theirs[key]) < 1e-2 for key in theirs)
    assert tiny.oracle("out/final").config.model_type == "qwen3"


@also_spawned
@pytest.mark.parametrize("flags", ["--adam-8bit", "--fsdp --dtype bfloat16"])
def test_the_same_layout_resumes_to_the_bit(project, flags):
    run = f"run recipe.toml --reward-in-process --world-size 2 {flags} --save-interval 2 --resume"
    succeeds(f"{run} --max-steps 4")
    unbroken = weights_of("out").clone()
    shutil.rmtree("out/step_000004")
    succeeds(f"{run} --max-steps 4")
    assert torch.equal(weights_of("out"), unbroken)


def test_8_bit_moments_resume_under_other_layouts(ckpt, tmp_path):
    rows = [TrainSequence(tokens=[*range(3 + n, 30)]) for n in range(4)]

    def moments(trainer):
        optimizer = trainer._driver.local.learners["actor"].optimizer
        return [each.decoded() for p, each in optimizer.moments.items() if p.ndim > 1]

    def opened(world, **sizes):
        return Trainer(
            world, ckpt, custom_config=ArenoConfig(optimizer={"adam_8bit": True}, **sizes)
        )

    def saved(trainer, number):
        trainer.save_checkpoint(tmp_path / str(number))
        trainer._driver.save_state(tmp_path / str(number))

    with opened(1) as trainer:
        trainer.train(rows, sft_loss_fn)
        saved(trainer, 0)
        expected = moments(trainer)
    for number, (world, sizes) in enumerate([(4, {"tp_size": 2}), (3, {"fsdp": True})]):
        with opened(world, **sizes) as trainer:
            trainer._driver.restore(tmp_path / str(number))
            saved(trainer, number + 1)
    with opened(1) as trainer:
        trainer._driver.restore(tmp_path / "2")
        # Each of three roundings moves a value by under one level, which is at most 4 / 127 of it.
        for ours, theirs in zip(moments(trainer), expected, strict=True):
            assert max(map(tiny.relative_error, ours, theirs)) < 0.05


def test_fsdp_keeps_its_graphs_only_while_the_weights_return_to_one_address(ckpt, monkeypatch):
    blocks, forgotten = [], []

    def allocate(_, size):
        if not blocks:
            blocks.append(torch.empty(size, dtype=torch.uint8))
        return blocks[0].fill_(255)

    params = SamplingParams(greedy=True, max_new_tokens=4)
    config = ArenoConfig(fsdp=True, optimizer={"lr": 0})
    with Trainer(2, ckpt, custom_config=config) as trainer:
        worker = trainer._driver.local
        memory = worker.model.weight_sharding._memory
        monkeypatch.setattr(memory, "allocate", partial(allocate, memory))
        monkeypatch.setattr(worker.executor, "forget_graphs", lambda: forgotten.append(step))
        for step in range(3):
            old = blocks.pop() if step == 2 else None  # while it is held, the next lies elsewhere
            (result,) = trainer.rollout_token_batch([[3, 4]], 1, params)
            storages = {p.untyped_storage().data_ptr() for p in worker.model.matrices()}
            assert storages == {blocks[0].data_ptr()}
            assert result.sequences[0].resp_tokens == tiny.oracle_greedy(
                tiny.oracle(ckpt), [3, 4], 4
            )
            trainer.train([TrainSequence(tokens=[3, 4, 5])], sft_loss_fn)
    assert forgotten == [0, 2] and old is not blocks[0]


def test_fsdp_holds_a_share_and_saves_a_file_at_a_time(ckpt, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_SMALLEST_FILE", 0)
    with Trainer(4, ckpt, custom_config=ArenoConfig(fsdp=True, optimizer={"lr": 0})) as trainer:
        trainer.rollout_token_batch([[3, 4]])
        trainer.train([TrainSequence(tokens=[3, 4, 5])], sft_loss_fn)
        matrices = trainer._driver.local.model.matrices()
        assert not any(p.untyped_storage().size() or p.grad is not None for p in matrices)
        assert all(len(held_rows(p)[0]) == -(-len(p) // 4) for p in matrices)
        (tmp_path / "taken").write_text("")
        with pytest.raises(ValueError, match="Choose another folder"):
            trainer.save_checkpoint(tmp_path / "taken")
        trainer.save_checkpoint(tmp_path / "saved")
    assert len([*tmp_path.glob("saved/*.safetensors")]) >= 4
    ours, theirs = (tiny.oracle(folder).state_dict() for folder in (tmp_path / "saved", ckpt))
    assert all(torch.equal(ours[name], tensor) for name, tensor in theirs.items())
