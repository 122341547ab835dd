"""One fixed batch gives the same gradients in TRL's trainers and in ours."""

import math
import shutil
from types import SimpleNamespace

import pytest
import torch

import areno
from areno.api import TrainSequence, dpo_loss_fn, grpo_loss_fn, sft_loss_fn
from areno.base.config import OptimizerConfig
from areno.batch.sequences import Draw
from areno.learner.learner import Learner
from areno.learner.limits import MicroBatchLimits
from areno.learner.optimizer import AdamW
from areno_algos import losses
from areno_algos.advantages import group_advantages
from helpers import tiny
from helpers.commands import saved_state

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

PROMPTS = ["two plus two", "three"]
GOOD, BAD = [" is four", " is odd."], [" is five or six", "?"]
NO_TEMPLATE = shutil.ignore_patterns("*.jinja")


class Captured(Exception):
    pass


def trl_gradients(trainer):
    """Trains until the first optimizer step, and leaves that step's gradient on the model."""
    from transformers import TrainerCallback

    class Stop(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            raise Captured

    trainer.add_callback(Stop())
    with pytest.raises(Captured):
        trainer.train()
    return trainer.model


@pytest.fixture
def common(ckpt, tmp_path):
    return SimpleNamespace(
        model=tiny.oracle(ckpt),
        tokenizer=tiny.tokenizer(),
        args={
            "output_dir": str(tmp_path),
            "use_cpu": True,
            "bf16": False,
            "gradient_checkpointing": False,
            "max_grad_norm": 0,
            "report_to": "none",
        },
    )


def row(prompt, response, **columns):
    encode = tiny.tokenizer().encode
    tokens = encode(prompt) + encode(response) + [tiny.EOS]
    return TrainSequence(tokens=tokens, prompt_len=len(prompt), **columns)


def assert_ours_match(ckpt, rows, loss_fn, theirs):
    model = tiny.ours(ckpt)
    learner = Learner(
        model, AdamW([], OptimizerConfig()), MicroBatchLimits(20, math.inf, fill=True)
    )
    learner.accumulate(rows, loss_fn, None)
    tiny.assert_same_gradients(model, ckpt, theirs)


def test_the_sft_gradient_matches_trls(ckpt, common):
    data = datasets.Dataset.from_dict({"prompt": PROMPTS, "completion": GOOD})
    config = trl.SFTConfig(**common.args)
    trainer = trl.SFTTrainer(
        common.model, config, train_dataset=data, processing_class=common.tokenizer
    )
    assert_ours_match(ckpt, list(map(row, PROMPTS, GOOD)), sft_loss_fn, trl_gradients(trainer))


def pair_rows(prompts=PROMPTS, good=GOOD):
    return [row(p, text) for p, *texts in zip(prompts, good, BAD, strict=True) for text in texts]


@pytest.mark.parametrize(("kind", "loss"), [("sigmoid", dpo_loss_fn), ("ipo", losses.ipo)])
def test_the_dpo_and_ipo_gradients_match_trls(ckpt, checkpoints, common, kind, loss):
    reference = tiny.oracle(checkpoints("llama"))
    data = datasets.Dataset.from_dict({"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD})
    config = trl.DPOConfig(beta=0.3, loss_type=kind, **common.args)
    trainer = trl.DPOTrainer(
        common.model, reference, config, train_dataset=data, processing_class=common.tokenizer
    )
    rows = pair_rows()
    for each in rows:
        each.ref_logprobs = [0, *tiny.oracle_logprobs(reference, each.tokens).tolist()]
    assert_ours_match(ckpt, rows, loss.bind(beta=0.3), trl_gradients(trainer))


def test_the_simpo_gradient_matches_trls(ckpt, common):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    data = datasets.Dataset.from_dict({"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD})
    shared = {"beta": 1.5, "label_smoothing": 0.1}
    config = CPOConfig(loss_type="simpo", cpo_alpha=0, simpo_gamma=0.7, **shared, **common.args)
    trainer = CPOTrainer(
        common.model, config, train_dataset=data, processing_class=common.tokenizer
    )
    assert_ours_match(
        ckpt, pair_rows(), losses.simpo.bind(gamma=0.7, **shared), trl_gradients(trainer)
    )


def test_the_orpo_gradient_matches_trls(ckpt, common):
    """TRL's cross-entropy also covers the prompt, and is a mean over tokens. So these prompts have
    nothing to predict, and the chosen replies have one length."""
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    prompts, good = ["a", "b"], [" is four", " is odd."]
    data = datasets.Dataset.from_dict({"prompt": prompts, "chosen": good, "rejected": BAD})
    config = ORPOConfig(beta=0.8, **common.args)
    trainer = ORPOTrainer(
        common.model, config, train_dataset=data, processing_class=common.tokenizer
    )
    assert_ours_match(
        ckpt, pair_rows(prompts, good), losses.orpo.bind(beta=0.8), trl_gradients(trainer)
    )


def test_the_grpo_gradient_matches_trls(ckpt, common):
    seen = []

    def reward(prompts, completion_ids, **_):
        rewards = [float(sum(ids) % 7) for ids in completion_ids]
        seen.extend(zip(prompts, completion_ids, rewards, strict=True))
        return rewards

    # Unscaled, because TRL divides by the sample deviation and we by the population's.
    config = trl.GRPOConfig(
        num_generations=4,
        max_completion_length=30,
        temperature=0.7,
        scale_rewards="none",
        **common.args,
    )
    data = datasets.Dataset.from_dict({"prompt": PROMPTS})
    theirs = trl_gradients(
        trl.GRPOTrainer(common.model, reward, config, data, processing_class=common.tokenizer)
    )
    prompts, responses, rewards = zip(*seen, strict=True)
    rows = [
        TrainSequence(
            tokens=common.tokenizer.encode(prompt) + ids,
            prompt_len=len(prompt),
            scalar_advantage=advantage,
            draws=[Draw(temperature=0.7)] * len(ids),
        )
        for prompt, ids, advantage in zip(
            prompts, responses, group_advantages(rewards, prompts, scale=False), strict=True
        )
    ]
    assert_ours_match(ckpt, rows, grpo_loss_fn, theirs)


def test_the_kto_gradient_matches_trls(ckpt, checkpoints, common, project, tmp_path):
    """The whole run is compared, so that its estimate of the KL is too."""
    rows = [
        {"prompt": prompt, "completion": text, "label": texts is GOOD}
        for texts in (GOOD, BAD)
        for prompt, text in zip(PROMPTS, texts, strict=True)
    ]
    reference = tiny.oracle(ckpt)
    reference.model.norm.weight.data.mul_(
        4
    )  # it is then too sure of itself, and the KL is positive
    reference.save_pretrained("reference")
    common.tokenizer.chat_template = None
    common.tokenizer.save_pretrained(shutil.copytree(ckpt, "plain", ignore=NO_TEMPLATE))
    weights = {"desirable_weight": 1.5, "undesirable_weight": 0.7}
    config = trl.KTOConfig(
        beta=0.03, train_sampling_strategy="sequential", **weights, **common.args
    )
    trainer = trl.KTOTrainer(
        common.model,
        reference,
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=common.tokenizer,
    )
    settings = {"algo": "kto", "ckpt": "plain", "ref_ckpt": "reference", "kto_beta": 0.03}
    (line,) = assert_a_runs_step_matches(rows, trl_gradients(trainer), **settings, **weights)
    assert line["train/kl"] > 1


def test_the_reward_models_gradient_matches_trls(ckpt, common, project):
    from transformers import AutoModelForSequenceClassification

    common.tokenizer.pad_token = "<|stop|>"
    scorer = AutoModelForSequenceClassification.from_pretrained(
        ckpt, num_labels=1, pad_token_id=common.tokenizer.pad_token_id
    )
    scorer.save_pretrained("scorer")
    common.tokenizer.save_pretrained("scorer")
    rows = [
        {
            "prompt": [{"role": "user", "content": prompt}],
            "chosen": [{"role": "assistant", "content": good}],
            "rejected": [{"role": "assistant", "content": bad}],
        }
        for prompt, good, bad in zip(PROMPTS, GOOD, BAD, strict=True)
    ]
    trainer = trl.RewardTrainer(
        scorer,
        trl.RewardConfig(**common.args),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=common.tokenizer,
    )
    assert_a_runs_step_matches(rows, trl_gradients(trainer), algo="reward_model", ckpt="scorer")


def assert_a_runs_step_matches(rows, theirs, **settings):
    # With betas of 0, AdamW's saved mean is the gradient itself.
    optimizer = {"adam_beta1": 0, "adam_beta2": 0, "grad_clip_norm": 1e9}
    result = areno.train(
        dataset=rows, batch_size=len(rows), max_steps=1, shuffle=False, **optimizer, **settings
    )
    ours = torch.cat([each.flatten() for each in saved_state(result.path, "actor.*.mean").values()])
    expected = torch.cat([each.grad.flatten() for each in theirs.parameters()])
    # Our parameters are fused and named differently, so the values are compared in sorted order.
    assert tiny.relative_error(ours.sort().values, expected.sort().values) < 1e-4
    return result.metrics
