"""A trainer that runs out of a GPU's memory retries smaller, or names the flag to change."""

import weakref

import pytest
import torch

from areno.api import (
    ArenoError,
    SamplingParams,
    TrainSequence,
    sft_loss_fn,
)
from areno.api.roles import ModelRole
from areno.nn.cache import PagedCache
from helpers.trainers import opened

ROWS = [TrainSequence(tokens=[first, *range(3, 22)], returns=[1.0] * 20) for first in range(3, 11)]


def short_of_memory(model, fits):
    """The last layer fails, in the backward pass if there is one, unless `fits`."""

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def check(_, arguments, options, hidden):
        if not fits(len(hidden), options["recompute"]):
            hidden.register_hook(fail) if hidden.requires_grad else fail()

    model.register_forward_hook(check, with_kwargs=True)


def test_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient(ckpt, caplog):
    found = []
    for most in (1000, 45):
        with opened(ckpt, dtype="float32") as trainer:
            trainer.ensure_roles({"critic": ModelRole("critic", str(ckpt), trainable=True)})
            for role in trainer._driver.local.roles.values():
                short_of_memory(role.model, lambda tokens, _, most=most: tokens <= most)
            results = [trainer.train(ROWS, sft_loss_fn), trainer.train_values("critic", ROWS)]
            found.append([each[key] for each in results for key in ("loss", "grad_norm")])
            assert len(caplog.messages) == (4 if most == 45 else 0)
            trainer.train(ROWS, sft_loss_fn)  # the smaller size is kept
            assert len(caplog.messages) <= 4
    assert found[1] == pytest.approx(found[0], rel=1e-5)


def test_out_of_memory_halves_the_micro_batch_in_scoring_too(ckpt):
    with opened(ckpt, dtype="float32") as trainer:
        expected = trainer.score_logprobs("actor", ROWS)
        short_of_memory(trainer._driver.local.model, lambda tokens, _: tokens < 30)
        assert trainer.score_logprobs("actor", ROWS) == expected


@pytest.mark.parametrize(
    ("loss", "runtime", "flag"),
    [
        (sft_loss_fn, {}, "--max-context-len"),
        (sft_loss_fn, {"activation_checkpointing": False}, "--activation-checkpointing"),
        (lambda pack, logprobs: logprobs.mean(), {}, "--mini-bs"),
    ],
)
def test_when_nothing_fits_the_error_names_the_flag_to_change(ckpt, loss, runtime, flag):
    with opened(ckpt, dtype="float32", runtime=runtime) as trainer:
        short_of_memory(trainer._driver.local.model, lambda *_: False)
        with pytest.raises(ArenoError, match=f"ran out of memory.*{flag}"):
            trainer.train(ROWS, loss)
        assert trainer.weight_version == 0


def test_one_row_that_is_too_long_is_recomputed(ckpt, caplog):
    with opened(ckpt, dtype="float32") as trainer:
        short_of_memory(trainer._driver.local.model, lambda _, recompute: recompute)
        assert trainer.train(ROWS[:1], sft_loss_fn)["grad_norm"] > 0
    assert "keeping fewer activations" in caplog.text


def test_the_cache_shrinks_to_the_memory_that_is_left(ckpt, monkeypatch, caplog):
    allocate, params = PagedCache.__init__, SamplingParams(seed=0, ignore_eos=True)

    def within_100_tokens(self, model, size, *others):
        if size.slots["tokens"] > 100:
            raise torch.OutOfMemoryError("CUDA out of memory")
        allocate(self, model, size, *others)

    with opened(ckpt, dtype="float32", runtime={"max_cache_tokens": 256}) as trainer:
        expected = trainer.rollout_token_batch([[3, 4]], 8, params)
        trainer._driver.engine.drop_cache()
        monkeypatch.setattr(PagedCache, "__init__", within_100_tokens)
        with pytest.raises(ArenoError, match="Lower --max-new-tokens"):
            trainer.rollout_token_batch([[3] * 120])
        assert trainer.rollout_token_batch([[3, 4]], 8, params) == expected
    assert "the cache is now 96 tokens" in caplog.text


def test_a_retry_holds_none_of_the_failed_activations(ckpt):
    with opened(ckpt, dtype="float32") as trainer:
        model, earlier = trainer._driver.local.model, []
        model.register_forward_pre_hook(lambda *_: assert_is_freed(earlier[0]) if earlier else None)
        model.norm.register_forward_hook(lambda *call: earlier.append(weakref.ref(call[2])))
        short_of_memory(model, lambda tokens, _: tokens < 100)
        trainer.train(ROWS, sft_loss_fn)
    assert len(earlier) > 1


def assert_is_freed(reference):
    assert reference() is None


def test_a_prefill_that_does_not_fit_is_cut_smaller(ckpt, caplog):
    prompts, params = [[first] * 200 for first in range(3, 9)], SamplingParams(seed=0)
    with opened(ckpt, dtype="float32") as trainer:
        expected = trainer.rollout_token_batch(prompts, 1, params)
        trainer._driver.engine.drop_cache()

        def within_300_tokens(_, inputs):
            if len(inputs[0]) > 300:
                raise torch.OutOfMemoryError("CUDA out of memory")

        trainer._driver.local.model.register_forward_pre_hook(within_300_tokens)
        assert trainer.rollout_token_batch(prompts, 1, params) == expected
    assert caplog.messages == ["Memory is short: a pass now prefills at most 256 tokens."]


def test_a_pass_that_never_fits_ends_in_advice(ckpt):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with opened(ckpt, dtype="float32", runtime={"max_cache_tokens": 64}) as trainer:
        hook = trainer._driver.local.model.register_forward_pre_hook(fail)
        with pytest.raises(ArenoError, match=r"ran out of memory\. Lower --max-cache-tokens"):
            trainer.rollout_token_batch([[3, 4]])
        hook.remove()
        assert trainer.rollout_token_batch([[3, 4]])[0].sequences[0].resp_tokens
