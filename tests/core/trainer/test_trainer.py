"""The SDK's `Trainer` works as a program uses it."""

import asyncio
import gc
import weakref

import pytest

from areno import Trainer
from areno.api import (
    Areno,
    ArenoConfig,
    ArenoError,
    SamplingParams,
    TrainSequence,
    grpo_loss_fn,
    gspo_loss_fn,
)
from areno.plugin import loss
from helpers import tiny


@pytest.fixture
def trainer(ckpt):
    with Trainer(1, ckpt, Areno, ArenoConfig(seed=0, optimizer={"lr": 1e-2})) as trainer:
        yield trainer


def rows_of(results):
    return [
        TrainSequence.from_rollout(result.prompt_tokens, sequence, advantage=index - 1.5)
        for result in results
        for index, sequence in enumerate(result.sequences)
    ]


def without_draws(rows):
    return [row.model_copy(update={"draws": []}) for row in rows]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.6}, {"top_k": 4}, {"top_p": 0.7}])
def test_the_trainer_agrees_with_the_sampler_after_every_update(trainer, backend, options):
    for _ in range(3):
        results = trainer.rollout_batch(["one", "another"], 4, SamplingParams(**options))
        metrics = trainer.train(rows_of(results), gspo_loss_fn)
        assert metrics["logprob_gap_max"] <= (0 if backend == "kernels" else 1e-4)
        assert metrics["clip_frac"] == 0


def test_ratios_are_real_so_a_second_update_clips(trainer):
    rows = rows_of(trainer.rollout_batch(["one"], 4))
    trainer.train(rows, grpo_loss_fn)
    again = trainer.train(rows, grpo_loss_fn)
    assert again["logprob_gap_max"] > 0.1
    assert again["clip_frac"] > 0


def test_hand_built_rows_take_the_last_temperature_and_warn_after_top_p(trainer):
    rows = rows_of(trainer.rollout_batch(["one"], 4, SamplingParams(temperature=0.5)))
    assert trainer.train(without_draws(rows), grpo_loss_fn)["logprob_gap_max"] == 0
    rows = rows_of(trainer.rollout_batch(["one"], 4, SamplingParams(top_p=0.5)))
    with pytest.warns(UserWarning, match="draws=sequence.draws"):
        trainer.train(without_draws(rows), grpo_loss_fn)


def test_supervised_rows_ignore_the_last_rollouts_temperature(trainer, ckpt):
    trainer.rollout_batch(["one"], 1, {"temperature": 0.2})
    expected = -tiny.oracle_logprobs(tiny.oracle(ckpt), [3, 4, 5]).mean().item()
    metrics = trainer.train([TrainSequence(tokens=[3, 4, 5])], loss()(lambda b: -b.logprobs))
    assert metrics["loss"] == pytest.approx(expected, rel=1e-5)


def test_accumulation_steps_cut_the_rows_into_updates(ckpt):
    rows, losses = [TrainSequence(tokens=[3, 4, token]) for token in range(5, 13)], []

    def nll(_, logprobs):
        return -logprobs.mean()

    for calls, steps in (([rows], 2), ([rows[:4], rows[4:]], None), ([rows], None)):
        with Trainer(1, ckpt) as trainer:
            for call in calls:
                trainer.train(call, nll, mini_bs=2, gradient_accumulation_steps=steps)
            losses.append(trainer.train(rows, nll)["loss"])
    assert losses[0] == losses[1] != losses[2]


def test_a_session_gives_its_settings_to_the_rollouts_inside(trainer):
    short = SamplingParams(max_new_tokens=3, ignore_eos=True)

    async def program():
        async with trainer.rollout_session(sampling_params=short, max_running_prompts=2):
            assert trainer._driver.engine.max_running == 2
            return trainer.rollout_batch(["one"], 5)

    assert [len(s.resp_tokens) for s in asyncio.run(program())[0].sequences] == [3] * 5
    assert trainer._driver.engine.max_running == 64


def test_a_seed_fixes_a_prompts_samples_and_keeps_them_distinct(trainer):
    seeded = SamplingParams(seed=7)
    first, twin, _ = trainer.rollout_batch(["one", "one", "two"], 3, seeded)
    assert trainer.rollout_batch(["six", "one"], 3, seeded)[1] == first
    assert len({tuple(s.resp_tokens) for s in first.sequences + twin.sequences}) == 6
    assert trainer.rollout_batch(["one"], 3) != trainer.rollout_batch(["one"], 3)


def test_prompts_are_wrapped_once(trainer):
    rendered = "<|turn|>user\nhi<|end|>\n<|turn|>assistant\n"
    results = trainer.rollout_batch(["hi", [{"role": "user", "content": "hi"}], rendered])
    assert [r.prompt_tokens for r in results] == [tiny.tokenizer().encode(rendered)] * 3


def test_a_base_model_takes_text_as_it_is(own_ckpt):
    (own_ckpt / "chat_template.jinja").unlink()
    with Trainer(1, own_ckpt) as trainer:
        assert trainer.rollout_batch(["hi"])[0].prompt_tokens == tiny.tokenizer().encode("hi")


def test_close_frees_the_model(trainer):
    model = weakref.ref(trainer._driver.local.model)
    with trainer.rollout_session(sampling_params=SamplingParams()):
        trainer.train(rows_of(trainer.rollout_batch(["one"], 2)), grpo_loss_fn)
        trainer.close()
    gc.collect()
    assert model() is None
    with pytest.raises(ArenoError, match="Call init"):
        trainer.rollout_batch(["one"])


ROW = TrainSequence(tokens=[3, 4])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda t: t.rollout_batch("one"), "must be a list"),
        (lambda t: t.rollout_batch(["one"], 0), "at least 1"),
        (lambda t: t.rollout_token_batch([3, 4]), "list of lists"),
        (lambda t: t.rollout_token_batch([[3], [999]]), "vocabulary"),
        (lambda t: t.train([], grpo_loss_fn), "non-empty"),
        (lambda t: t.train([ROW], grpo_loss_fn), "needs `advantages`"),
        (lambda t: t.train([ROW], lambda *_: 1.0), "scalar tensor"),
        (lambda t: t.train([ROW, TrainSequence(tokens=[3, 999])], grpo_loss_fn), "row 1"),
        (lambda t: t.train([TrainSequence(tokens=[3, 4], loss_mask=[0, 0])], sum), "No token"),
        (lambda t: TrainSequence(tokens=[3, 4], logprobs=[0]), "1 entries for 2 tokens"),
        (lambda t: ArenoConfig(optimizer={"weight_decy": 1}), "Did you mean 'weight_decay'"),
        (lambda t: t.rollout_batch([{"role": "user", "content": "hi"}]), "must be a list"),
        (lambda t: t.train([ROW], "gspo"), "Give a function"),
        (lambda t: t.train([ROW], loss()(lambda batch: batch.logprobs.mean())), "one term"),
        (lambda t: loss(divisor="token")(sum), "must be one of"),
        (lambda t: Trainer(3, "model", custom_config=ArenoConfig(tp_size=2)), "must divide"),
    ],
)
def test_misuse_is_explained_and_leaves_the_trainer_usable(trainer, call, words):
    with pytest.raises(ValueError, match=words):
        call(trainer)
    assert not trainer._driver.engine.busy
    assert len(trainer.rollout_batch(["one"])) == 1
