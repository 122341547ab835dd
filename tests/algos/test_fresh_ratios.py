"""Rounding in the sampler's log-probs, as bf16 makes on a GPU, is no change of policy."""

import math
import random

import pytest

import areno
from areno import api
from areno.api import ArenoConfig, SamplingParams, TrainSequence
from areno.engine import request
from areno.trainer import temperatures
from helpers.commands import lines, succeeds

pytestmark = pytest.mark.filterwarnings("error:These rows")
CLIPPED = ["grpo", "gspo", "dapo", "dr_grpo", "rloo", "cispo", "ppo"]
DEVIATION = 0.03


@pytest.fixture(autouse=True)
def rounding(monkeypatch):
    rng, build = random.Random(0), request.RolloutSequence

    def rounded(resp_logprobs, **others):
        noisy = [logprob + rng.gauss(0, DEVIATION) for logprob in resp_logprobs]
        return build(resp_logprobs=noisy, **others)

    monkeypatch.setattr(request, "RolloutSequence", rounded)
    monkeypatch.setattr(temperatures, "_LARGE_GAP_EXACT", temperatures._LARGE_GAP_ROUNDED)


def trainer_at(ckpt, lr):
    return areno.Trainer(1, ckpt, custom_config=ArenoConfig(optimizer={"lr": lr}, seed=0))


def fresh_rows(trainer, by_hand):
    params = SamplingParams(max_new_tokens=6, ignore_eos=True)
    (result,) = trainer.rollout_batch(["what is 2 + 3?"], 32, params)
    prompt, rows = result.prompt_tokens, []
    for index, each in enumerate(result.sequences):
        advantage = (-1.0) ** index
        rows.append(
            TrainSequence(
                tokens=prompt + each.resp_tokens,
                prompt_mask=[True] * len(prompt) + [False] * 6,
                logprobs=[0.0] * len(prompt) + each.resp_logprobs,
                advantages=[0.0] * len(prompt) + [advantage] * 6,
            )
            if by_hand
            else TrainSequence.from_rollout(prompt, each, advantage)
        )
    return rows


def stock_loss(name):
    parameters = {"max_new_tokens": 6} if name == "dr_grpo" else {}
    return getattr(api, f"{name}_loss_fn").bind(**parameters)


@pytest.mark.parametrize("algo", [*CLIPPED, "distill"])
@pytest.mark.parametrize("more", ["", "--mini-bs 4 --activation-checkpointing"])
def test_a_run_clips_no_fresh_sample(project, ckpt, algo, more):
    (project / "recipe.toml").write_text(f'ckpt = "{ckpt}"\ndataset_path = "rows.jsonl"\n')
    own = {"distill": f"--teacher-ckpt {ckpt}", "ppo": "--critic-warmup-steps 0"}.get(algo, "")
    reward = "--reward reward.py --reward-in-process" * (algo != "distill")
    succeeds(
        f"run recipe.toml --algo {algo} {own} {reward} {more} --max-new-tokens 4 --lr 1e-2 "
        "--max-steps 2 --save-path out"
    )
    for line in lines("out/metrics.jsonl"):
        assert line["train/logprob_gap_max"] > DEVIATION
        assert (line["train/ratio_mean"], line.get("train/clip_frac", 0)) == (1, 0)


@pytest.mark.parametrize("name", [*CLIPPED, "distill"])
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_stock_loss_clips_no_fresh_row(ckpt, name, by_hand, is_wrapped):
    loss = stock_loss(name)
    with trainer_at(ckpt, 1e-2) as trainer:
        for _ in range(2):
            rows = fresh_rows(trainer, by_hand)
            metrics = trainer.train(rows, (lambda *given: loss(*given)) if is_wrapped else loss)
            assert metrics["logprob_gap_max"] > DEVIATION
            assert (metrics["ratio_mean"], metrics.get("clip_frac", 0)) == (1, 0)


@pytest.mark.parametrize("by_hand", [False, True])
def test_later_updates_on_the_same_rows_clip_around_the_weights_that_sampled(ckpt, by_hand):
    with trainer_at(ckpt, 1e-2) as trainer:
        rows = fresh_rows(trainer, by_hand)
        before = trainer.score_logprobs("actor", rows)
        trainer.train(rows, api.grpo_loss_fn)
        after = trainer.score_logprobs("actor", rows)
        metrics = trainer.train(rows, api.grpo_loss_fn)
    ratios = [
        math.exp(now[index] - then[index])
        for row, then, now in zip(rows, before, after, strict=True)
        for index in row.trained_indices()
    ]
    assert metrics["ratio_mean"] == pytest.approx(sum(ratios) / len(ratios), rel=1e-5)
    assert metrics["clip_frac"] > 0


def test_a_step_of_several_updates_sees_no_change_where_there_is_none(ckpt):
    with trainer_at(ckpt, 0) as trainer:
        rows = fresh_rows(trainer, by_hand=True)
        metrics = trainer.train(rows, api.gspo_loss_fn, mini_bs=8, gradient_accumulation_steps=1)
    assert (metrics["ratio_mean"], metrics["clip_frac"]) == (1, 0)
