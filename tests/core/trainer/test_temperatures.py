"""A row built by hand is scored at its own temperature, and a wrong one is reported."""

import math
import warnings

import pytest

import areno
from areno.api import ArenoConfig, SamplingParams, TrainSequence, dpo_loss_fn, grpo_loss_fn
from areno.api.roles import ModelRole
from areno.trainer import driver
from areno.trainer.trainer import driver_of


@pytest.fixture
def trainer(ckpt):
    with areno.Trainer(1, ckpt, custom_config=ArenoConfig(optimizer={"lr": 0}, seed=0)) as trainer:
        yield trainer


def sampled(trainer, temperature, prompt=None):
    """Returns rows as the original's programs build them, with no `draws`."""
    params = SamplingParams(temperature=temperature, max_new_tokens=6, ignore_eos=True)
    (result,) = trainer.rollout_batch(["what is 2 + 3?"], 2, params)
    prompt = prompt or result.prompt_tokens
    return [
        TrainSequence(
            tokens=prompt + each.resp_tokens,
            prompt_len=len(prompt),
            logprobs=[0.0] * len(prompt) + each.resp_logprobs,
            scalar_advantage=advantage,
        )
        for each, advantage in zip(result.sequences, (1.0, -0.5), strict=True)
    ]


def gap(trainer, rows):
    with warnings.catch_warnings(action="error"):
        return trainer.train(rows, grpo_loss_fn)["logprob_gap_max"]


@pytest.mark.parametrize("as_lists", [False, True])
def test_dpo_between_equal_models_starts_level_after_a_rollout(trainer, ckpt, as_lists):
    trainer.ensure_roles({"ref": ModelRole("ref", str(ckpt), False)})
    rows = [
        TrainSequence(tokens=r.tokens, prompt_mask=r.prompt_mask) for r in sampled(trainer, 0.7)
    ]
    scores = trainer.score_logprobs("ref", [row.tokens for row in rows] if as_lists else rows)
    for row, own in zip(rows, scores, strict=True):
        row.ref_logprobs = own
    sampled(trainer, 1.3)
    assert trainer.train(rows, dpo_loss_fn)["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_an_empty_session_changes_no_rows_temperature(trainer):
    rows = sampled(trainer, 1)
    with trainer.rollout_session(sampling_params=SamplingParams(temperature=0.7)):
        pass
    assert gap(trainer, rows) == 0


def test_rows_of_several_rollouts_keep_their_own_temperatures(trainer):
    rows = [row for temperature in (0.5, 1, 1.5) for row in sampled(trainer, temperature)]
    for row, scores in zip(
        rows, trainer.score_logprobs("actor", [r.tokens for r in rows]), strict=True
    ):
        assert scores[-6:] == row.logprobs[-6:]
    assert gap(trainer, rows) == 0


def test_rows_without_the_template_get_a_warning_that_says_so(trainer):
    rows = sampled(trainer, 1, prompt=trainer.get_tokenizer().encode("what is 2 + 3?"))
    with pytest.warns(UserWarning, match="`rollout_batch` adds the chat template"):
        assert trainer.train(rows, grpo_loss_fn)["logprob_gap_max"] > 0.5


def test_rows_of_older_weights_may_have_a_gap(ckpt):
    with areno.Trainer(1, ckpt, custom_config=ArenoConfig(optimizer={"lr": 0.1})) as trainer:
        rows = sampled(trainer, 0.7)
        assert gap(trainer, rows) == 0 and gap(trainer, rows) > 0.5


def test_train_gives_the_originals_metrics(trainer):
    metrics = trainer.train(sampled(trainer, 1), grpo_loss_fn)
    assert (metrics["advantage_mean"], metrics["policy_loss"]) == pytest.approx((0.25, -0.25))


def test_a_dropped_role_gives_its_memory_back(ckpt, monkeypatch):
    monkeypatch.setattr(driver, "check_role", lambda *_: 1 << 29)
    monkeypatch.setattr(driver, "bytes_for_a_rank", lambda _: 1 << 30)
    with areno.Trainer(1, ckpt) as trainer:
        before = driver_of(trainer).memory
        for _ in range(3):
            trainer.ensure_roles({"ref": ModelRole("ref", str(ckpt), False)})
            assert driver_of(trainer).memory != before
            trainer.drop_role("ref")
        assert driver_of(trainer).memory == before and gap(trainer, sampled(trainer, 1)) == 0
