"""A role says what its head gives and whether it trains, whatever it is named."""

import pytest
import torch

import areno
from areno.api import ArenoConfig, ArenoError, TrainSequence, clipped_value_loss_fn
from areno.plugin import LossBatch, ModelRole
from helpers.commands import lines, saved_state, succeeds

ROW = TrainSequence(tokens=[3, 4, 5, 6], prompt_len=2, returns=[0, 0, 1, -1])
PLUGIN = """
from areno.plugin import Algorithm, ModelRole, RunConfig, TrainSequence, hookimpl, loss

ARENO_API_VERSION = 2
squared_error = loss()(lambda batch: (batch.values - batch.returns).square())
likelihood = loss()(lambda batch: -batch.logprobs)

class TwoRoles(Algorithm):
    config_type = RunConfig

    def roles(self):
        heads = {"gauge": "value", "student": "lm"}
        return [ModelRole(name, self.config.ckpt, True, 1e-2, head) for name, head in heads.items()]

    def step(self, step):
        rows = [TrainSequence(tokens=[3, 4, 5, 6], prompt_len=2, returns=[0, 0, 1, 1])]
        for role in ("actor", "gauge", "student"):
            step.metrics[role] = sum(step.score(role, rows)[0])
        step.train_role("gauge", rows, squared_error)
        step.train_role("student", rows, likelihood)

@hookimpl
def areno_algorithms():
    return {"two_roles": lambda: TwoRoles}
"""


@pytest.mark.parametrize("flags", ["", "--lora-rank 2"])
def test_a_plugins_own_roles_train_and_resume(project, ckpt, install, flags):
    install("two-roles", PLUGIN)
    run = f"train --algo two_roles --ckpt {ckpt} --dataset-path rows.jsonl {flags}"
    succeeds(f"{run} --max-steps 3 --save-path whole")
    first, _, last = lines("whole/metrics.jsonl")
    assert (first["gauge"], first["gauge/loss"]) == (0, 1) and last["gauge"] > 0
    assert first["actor"] == first["student"] == last["actor"] < last["student"]

    for steps in (1, 3):
        succeeds(f"{run} --max-steps {steps} --save-path parts --resume")
    torch.testing.assert_close(saved_state("parts"), saved_state("whole"), rtol=0, atol=0)


def test_a_declared_value_head_is_the_critic_under_another_name(ckpt):
    roles = [ModelRole("critic", str(ckpt), True), ModelRole("v", str(ckpt), True, head="value")]
    with areno.Trainer(1, ckpt, custom_config=ArenoConfig(optimizer={"lr": 1e-2})) as trainer:
        trainer.ensure_roles({role.name: role for role in roles})
        assert trainer.train_values("critic", [ROW]) == trainer.train_values("v", [ROW])
        (values,) = trainer.score_values("v", [ROW])
        assert any(values) and trainer.score_values("critic", [ROW]) == [values]


def test_a_declared_head_overrules_the_name(ckpt):
    with areno.Trainer(1, ckpt) as trainer:
        trainer.ensure_roles({"critic": ModelRole("critic", str(ckpt), head="lm")})
        assert trainer.score_logprobs("critic", [ROW]) == trainer.score_logprobs("actor", [ROW])


@pytest.mark.parametrize(
    ("role", "words"),
    [
        ({"name": "x", "head": "values"}, "must be one of"),
        ({"name": "x", "head": "reward"}, "is no reward model"),
        ({"name": "x", "trainable": True}, "unless it declares its `head`"),
        ({"name": "x", "head": "value"}, "is not trainable"),
        ({"name": "actor", "head": "value"}, "The actor is this Trainer's model"),
    ],
)
def test_a_role_that_cannot_work_is_refused(ckpt, role, words):
    with areno.Trainer(1, ckpt) as trainer, pytest.raises(ArenoError, match=words):
        trainer.ensure_roles({role["name"]: ModelRole(path=str(ckpt), **role)})
        trainer.train_values(role["name"], [ROW])


def test_the_value_loss_takes_the_larger_of_the_free_and_the_clipped_error():
    columns = {"values": [1.0, 1.0, 0.1], "old_values": [0.0] * 3, "returns": [2.0, 0.0, 1.0]}
    zeros, tensors = torch.zeros(3), {name: torch.tensor(each) for name, each in columns.items()}
    batch = LossBatch(zeros, zeros, zeros, zeros.long(), tensors)
    terms, metrics = clipped_value_loss_fn.bind(clip=0.5, coef=2).evaluate(batch)
    assert terms.tolist() == pytest.approx([2 * 1.5**2, 2 * 1.0**2, 2 * 0.9**2])
    assert metrics["value_clip_frac"].tolist() == [True, False, False]
