"""Distillation over the teacher's top tokens takes the gradient of the KL's equation."""

import pytest
import torch

import areno
from areno.run.step import Step
from helpers import tiny
from helpers.commands import saved_state
from helpers.marks import slow

ROWS = [{"prompt": "one"}, {"prompt": "two and three"}]


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (5, {"temperature": 0.7}),
        (tiny.VOCAB, {}),
        (5, {"world_size": 2, "tp_size": 2}),
        slow(5, {"world_size": 2, "cp_size": 2, "fsdp": True}),
    ],
)
def test_the_loss_and_gradient_are_the_equations(
    project, ckpt, checkpoints, monkeypatch, count, settings
):
    rows, train = [], Step.train

    def noting(self, given, *rest):
        rows.extend(given)
        train(self, given, *rest)

    monkeypatch.setattr(Step, "train", noting)
    result = areno.train(
        **{"algo": "distill", "teacher_ckpt": checkpoints("llama"), "teacher_top_k": count},
        **{"adam_beta1": 0, "adam_beta2": 0, "grad_clip_norm": 1e9},  # the mean is the gradient
        **{"ckpt": ckpt, "dataset": ROWS, "max_new_tokens": 5, "max_steps": 1} | settings,
    )
    student, teacher, terms = tiny.oracle(ckpt), tiny.oracle(checkpoints("llama")), []
    for row in rows:
        before = [index - 1 for index in row.trained_indices()]
        ours, theirs = (
            (model(torch.tensor([row.tokens])).logits[0, before] / settings.get("temperature", 1))
            .double()
            .softmax(-1)
            for model in (student, teacher)
        )
        p, top = theirs.detach().topk(count)
        q = ours.gather(1, top)
        if count < tiny.VOCAB:
            p, q = (torch.cat([each, 1 - each.sum(1, keepdim=True)], 1) for each in (p, q))
        terms.append((p * (p / q).log()).sum(1))
    (kl := torch.cat(terms).mean()).backward()
    assert result.metrics[0]["train/loss"] == pytest.approx(kl.item(), rel=1e-4)
    found = torch.cat([g.flatten() for g in saved_state(result.path, "actor.*.mean").values()])
    expected = torch.cat([each.grad.flatten() for each in student.parameters()])
    assert tiny.relative_error(found.sort().values, expected.sort().values) < 1e-4
