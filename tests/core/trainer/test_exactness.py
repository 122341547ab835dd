"""On the CPU's kernels, a token's log-prob has the same bits however it came to be computed."""

import random

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from areno import Trainer
from areno.api import ArenoConfig, SamplingParams, TrainSequence, grpo_loss_fn
from areno.api.roles import ModelRole
from areno.testing import perturb, tiny_checkpoint
from helpers import families, tiny
from helpers.engines import generate, make_engine
from helpers.threads import threads


@pytest.fixture(scope="module")
def folders(checkpoints, tmp_path_factory):
    # As many experts and choices as Qwen3-30B-A3B, since torch's reductions vary with those sizes.
    sizes = families.FAMILIES["qwen3-moe"][1] | {"num_experts": 128, "num_experts_per_tok": 8}
    torch.manual_seed(0)
    sparse = transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(**sizes, norm_topk_prob=True)
    )
    perturb(sparse).save_pretrained(folder := tmp_path_factory.mktemp("moe"))
    return {
        "moe": folder,
        **{name: checkpoints(name) for name in ("llama3", "qwen2", "qwen3-yarn")},
    }


@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3-yarn", "moe"])
@settings(max_examples=5)
@given(st.integers(0, 10**6))
def test_prefill_decode_and_training_agree_under_any_load(folders, name, seed):
    rng, stem = random.Random(seed), random.Random(seed).choices(range(3, 40), k=150)
    truncations = [{}, {"top_k": 9}, {"top_p": 0.8}, {"greedy": True}]
    requests = [
        (
            stem[: rng.choice([1, 20, 150])] + rng.choices(range(3, 40), k=rng.randint(0, 5)),
            SamplingParams(
                seed=n,
                temperature=rng.choice([0.6, 1]),
                max_new_tokens=rng.randint(1, 20),
                **rng.choice(truncations),
            ),
        )
        for n in range(rng.randint(2, 20))
    ]
    config = ArenoConfig(runtime={"micro_batch_tokens": rng.choice([30, 999])})
    with Trainer(1, folders[name], custom_config=config) as trainer:
        model = trainer._driver.local.model
        with threads(1):
            alone = [generate(make_engine(model), [request])[0] for request in requests]
        page = rng.choice([1, 5, 16])
        pages = 180 // page + rng.choice([1, 500])  # with few, requests are preempted
        with threads(rng.randint(1, 3)):
            engine = make_engine(model, pages, page, 32, rng.choice([13, 512]))
            assert generate(engine, requests) == alone
        rows = [
            TrainSequence.from_rollout(p, s, 1) for (p, _), s in zip(requests, alone, strict=True)
        ]
        with threads(rng.randint(1, 3)):
            assert trainer.train(rows, grpo_loss_fn, mini_bs=None)["logprob_gap_max"] == 0


@pytest.mark.parametrize("name", ["qwen2", "moe"])
def test_frozen_weights_are_kept_in_bf16_only_where_that_changes_no_bit(
    folders, tmp_path, monkeypatch, name
):
    tiny.oracle(folders[name]).bfloat16().save_pretrained(tmp_path)
    config, found = ArenoConfig(lora={"rank": 2}, optimizer={"lr": 0.01}, seed=0), []
    for dtype in (torch.bfloat16, torch.float32):
        with Trainer(1, tmp_path, custom_config=config) as trainer:
            trainer.ensure_roles({"ref": ModelRole("ref", str(folders[name]))})
            actor, ref = (role.model.head_weight for role in trainer._driver.local.roles.values())
            assert (actor.dtype, ref.dtype) == (dtype, torch.float32)
            for count in (3, 12, 3):
                (result,) = trainer.rollout_token_batch([[*range(3, 40)] * 4], count)
                rows = [
                    TrainSequence.from_rollout(result.prompt_tokens, s, 1) for s in result.sequences
                ]
                metrics = trainer.train(rows, grpo_loss_fn)
                assert metrics["logprob_gap_max"] == 0
            found.append((rows, metrics["grad_norm"]))
        monkeypatch.setattr("areno.checkpoint.build.exact_in_bf16", lambda *_: set())
    assert found[0] == found[1]


@pytest.mark.parametrize("cut", [{"top_p": 0.9}, {"top_k": 200, "top_p": 0.95}])
def test_a_large_kept_set_may_end_among_equal_logits(tmp_path, cut):
    sizes = {"vocab_size": 530, "tie_word_embeddings": False}
    model = tiny.oracle(folder := tiny_checkpoint(tmp_path, "qwen2", **sizes))
    model.lm_head.weight.data.mul_(0.1)[258:] = 0  # as padded rows are
    model.save_pretrained(folder)
    with Trainer(1, folder) as trainer:
        (result,) = trainer.rollout_token_batch([[3, 4]], 8, SamplingParams(seed=0, **cut))
        rows = [TrainSequence.from_rollout([3, 4], s, 1) for s in result.sequences]
        assert trainer.train(rows, grpo_loss_fn)["logprob_gap_max"] == 0
