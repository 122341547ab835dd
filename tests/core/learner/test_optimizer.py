"""AdamW matches torch's, with its schedules, 8-bit moments and offloading."""

import math

import pytest
import torch

from areno.api import ArenoError, TrainSequence
from areno.base.config import OptimizerConfig
from areno.learner.learner import Learner
from areno.learner.limits import MicroBatchLimits
from areno.learner.moments import Moments
from areno.learner.optimizer import AdamW, LossScale, learning_rate
from helpers import tiny


def test_adamw_with_clipping_matches_torch(backend):
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in ((30, 20), (20,))]
    theirs = [torch.nn.Parameter(parameter.detach().clone()) for parameter in ours]
    optimizer = AdamW(ours, OptimizerConfig(lr=0.01, weight_decay=0.1, grad_clip_norm=1))
    groups = [{"params": theirs[:1], "weight_decay": 0.1}, {"params": theirs[1:]}]
    reference = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), weight_decay=0)
    for scale in (1, 0.001, 0, 5):
        for own, other in zip(ours, theirs, strict=True):
            other.grad = scale * torch.randn_like(other)
            own.grad = other.grad.clone() if scale else None
        norm = torch.nn.utils.clip_grad_norm_(theirs, 1)
        reference.step()
        assert optimizer.step()["grad_norm"] == pytest.approx(float(norm), rel=1e-5)
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("constant", [5, 10, 10, 10, 10, 10, 10, 10]),
        ("linear", [5, 10, 10, 8, 6, 4, 2, 2]),
        ("cosine", [5, 10, 10, 6 + 8**0.5, 6, 6 - 8**0.5, 2, 2]),
    ],
)
def test_the_learning_rate_follows_each_schedule(style, expected):
    config = OptimizerConfig(
        lr=10, min_lr=2, lr_warmup_steps=2, lr_decay_steps=6, lr_decay_style=style
    )
    assert [learning_rate(config, step) for step in range(8)] == pytest.approx(expected)


def test_a_non_finite_gradient_changes_nothing(ckpt):
    model = tiny.ours(ckpt)
    learner = Learner(model, AdamW(model.parameters(), OptimizerConfig()), MicroBatchLimits(99, 99))
    rows = [TrainSequence(tokens=[3, 4, 5])]
    with pytest.raises(ArenoError, match="not finite"):
        learner.update(rows, lambda _, logprobs: logprobs.sum() * math.nan, None)
    torch.testing.assert_close(model.state_dict(), tiny.ours(ckpt).state_dict(), rtol=0, atol=0)
    assert learner.update(rows, lambda _, logprobs: logprobs.sum(), None)["grad_norm"] > 0


def test_8_bit_adamw_follows_the_fp32_one_in_a_quarter_of_the_memory():
    torch.manual_seed(0)
    sizes, pull = torch.logspace(-3, 0, 300).expand(1000, -1), torch.randn(1000, 300)
    weights = [torch.nn.Parameter(torch.zeros(1000, 300)) for _ in range(2)]
    optimizers = [
        AdamW([weight], OptimizerConfig(betas=(0.9, 0.999), adam_8bit=small))
        for weight, small in zip(weights, (False, True), strict=True)
    ]
    for step in range(200):
        grad = sizes * (pull + torch.randn(1000, 300)) * 0.99**step
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = grad.clone()
            optimizer.step()
    assert 0 < tiny.relative_error(weights[1], weights[0]) < 0.1
    full, small = (
        sum(t.nbytes for t in o.moments[o.parameters[0]].tensors().values()) for o in optimizers
    )
    assert small < 0.26 * full


def test_offloaded_moments_are_copied_to_the_device_and_back(monkeypatch):
    # "cpu:0" counts as another device, so this takes the copying path.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    moments = Moments(5, torch.device("cpu"), torch.device("cpu", 0))
    for step in (1, 2):
        for _, mean, _ in moments.chunks(step):
            assert mean.data_ptr() != moments._values.data_ptr()
            mean += 1
    assert moments._values[0].tolist() == [2] * 5


def test_the_loss_scale_falls_to_one_and_doubles_after_clean_updates():
    scale = LossScale(8.0)
    assert [scale.lower() for _ in range(3)] == [True, True, False] and scale.value == 1
    for _ in range(399):
        scale.count_update()
    assert scale.value == 2
