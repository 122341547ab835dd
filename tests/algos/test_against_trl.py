"""One fixed batch gives the same gradients in TRL's trainers and in ours."""

import math
from types import SimpleNamespace

import pytest

from areno.api import TrainSequence, dpo_loss_fn, grpo_loss_fn, sft_loss_fn
from areno.base.config import OptimizerConfig
from areno.batch.sequences import Draw
from areno.learner.learner import Learner
from areno.learner.limits import MicroBatchLimits
from areno.learner.optimizer import AdamW
from areno_algos.advantages import group_advantages
from helpers import tiny

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

PROMPTS = ["two plus two", "three"]
GOOD, BAD = [" is four", " is odd."], [" is five or six", "?"]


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


def test_the_dpo_gradient_matches_trls(ckpt, checkpoints, common):
    reference = tiny.oracle(checkpoints("llama"))
    data = datasets.Dataset.from_dict({"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD})
    config = trl.DPOConfig(beta=0.3, **common.args)
    trainer = trl.DPOTrainer(
        common.model, reference, config, train_dataset=data, processing_class=common.tokenizer
    )
    rows = [row(p, text) for p, *texts in zip(PROMPTS, GOOD, BAD, strict=True) for text in texts]
    for each in rows:
        each.ref_logprobs = [0, *tiny.oracle_logprobs(reference, each.tokens).tolist()]
    assert_ours_match(ckpt, rows, dpo_loss_fn.bind(beta=0.3), trl_gradients(trainer))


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
