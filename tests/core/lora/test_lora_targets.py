"""Adapters on experts, routers, embeddings, heads and whole modules go to and from `peft`."""

import peft
import pytest
import torch

from areno.api import ArenoError, SamplingParams, TrainSequence, grpo_loss_fn
from areno.api.roles import ModelRole
from helpers import tiny
from helpers.adapters import (
    TOKENS,
    assert_same_scores,
    assert_same_scores_and_gradients,
    learn,
    opened,
    peft_adapter,
    scores,
)
from helpers.commands import succeeds
from helpers.marks import slow

TIED, UNTIED, SPARSE = "llama", "llama3", "qwen3-moe"
VOCABULARY = ["embed_tokens", "lm_head"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
OURS = [
    (TIED, {"target_modules": ["q_proj", *VOCABULARY]}),
    (TIED, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    (TIED, {"trainable_tokens": ["a", "<|end|>"]}),
    (UNTIED, {"target_modules": VOCABULARY}),
    (UNTIED, {"modules_to_save": [*VOCABULARY, "down_proj"]}),
    (UNTIED, {"trainable_tokens": ["a", "z"]}),
    (SPARSE, {"target_modules": ["all-linear"]}),
    (SPARSE, {"target_modules": ["experts.down_proj", "gate"]}),
]


@pytest.fixture
def base(checkpoints, family):
    return lambda name: family(name) if name == SPARSE else checkpoints(name)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (TIED, {"target_modules": ["embed_tokens"]}),
        (TIED, {"target_modules": ["lm_head"]}),
        (TIED, {"modules_to_save": VOCABULARY}),
        (TIED, {"modules_to_save": ["embed_tokens", "norm"]}),
        (TIED, {"trainable_token_indices": [7, 4]}),
        (TIED, {"trainable_token_indices": {"embed_tokens": [7, 4]}}),
        (UNTIED, {"target_modules": VOCABULARY}),
        (UNTIED, {"modules_to_save": ["lm_head", "o_proj"]}),
        (UNTIED, {"trainable_token_indices": [7, 4]}),
        (UNTIED, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 6]}}),
        (UNTIED, {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"0.self_attn.q_proj": 11}}),
        (SPARSE, {"target_parameters": EXPERTS}),
        (SPARSE, {"target_parameters": EXPERTS[:1]}),
        (SPARSE, {"target_parameters": ["mlp.gate.weight"]}),
    ],
)
def test_pefts_adapter_gives_its_scores_and_gradients_here(base, tmp_path, name, options):
    options = {"target_modules": ["q_proj", "v_proj"]} | options
    theirs = peft_adapter(tiny.oracle(base(name)), tmp_path, **options)
    assert_same_scores_and_gradients(base(name), theirs, tmp_path)


@pytest.mark.parametrize(("name", "lora"), OURS)
def test_our_adapter_loads_in_peft_and_here_and_merges(base, tmp_path, name, lora):
    folder = tmp_path / "adapter"
    with opened(base(name), lora={"rank": 3} | lora) as trainer:
        trainer.ensure_roles({"ref": ModelRole("ref", str(base(name)))})
        start = scores(trainer)
        learn(trainer)
        trainer.save_checkpoint(folder)
        assert tiny.relative_error(trained := scores(trainer), start) > 1e-3
        assert_same_scores(trainer, peft.PeftModel.from_pretrained(tiny.oracle(base(name)), folder))
        assert torch.equal(scores(trainer, "ref"), start)
        succeeds(f"export {folder} {tmp_path}/merged --merge")
        assert_same_scores(trainer, tiny.oracle(tmp_path / "merged"))
    with opened(base(name), lora={"adapter_path": folder}) as trainer:
        assert torch.equal(scores(trainer), trained)


@pytest.mark.parametrize(("name", "lora"), OURS)
def test_each_update_reaches_the_sampler(base, name, lora):
    with opened(base(name), lora={"rank": 3} | lora) as trainer:
        trainer.ensure_roles({"ref": ModelRole("ref", str(base(name)))})
        for seed in range(3):
            params = SamplingParams(max_new_tokens=5, seed=seed)
            (result,) = trainer.rollout_token_batch([TOKENS], 3, params)
            rows = [TrainSequence.from_rollout(TOKENS, each, 1) for each in result.sequences]
            trainer.score_logprobs("ref", rows)
            fresh = [each[len(TOKENS) :] for each in trainer.score_logprobs("actor", rows)]
            assert fresh == [each.resp_logprobs for each in result.sequences]
            assert trainer.train(rows, grpo_loss_fn)["logprob_gap_max"] == 0


@pytest.mark.parametrize(("name", "lora"), [*OURS[:3], *(slow(*each) for each in OURS[3:])])
def test_tensor_parallel_ranks_train_and_save_the_same_adapter(base, tmp_path, name, lora):
    with opened(base(name), lora={"rank": 3} | lora) as alone:
        norm, expected = learn(alone, steps=2)["grad_norm"], scores(alone)
    with opened(base(name), 2, lora={"rank": 3} | lora) as trainer:
        assert learn(trainer, steps=2)["grad_norm"] == pytest.approx(norm, rel=1e-4)
        trainer.save_checkpoint(tmp_path)
    with opened(base(name), 2, lora={"adapter_path": tmp_path}) as trainer:
        assert tiny.relative_error(scores(trainer), expected) < 1e-4


@pytest.mark.parametrize(
    ("lora", "words"),
    [
        ({"target_modules": ["q_prj"]}, "Did you mean 'q_proj'"),
        ({"modules_to_save": ["classifier"]}, "no module 'classifier'"),
        ({"modules_to_save": ["q_proj"]}, "Save both or neither"),
        ({"trainable_tokens": ["ab"]}, "is 2 tokens"),
        ({"trainable_tokens": ["a"], "modules_to_save": ["lm_head"]}, "both whole and at chosen"),
    ],
)
def test_what_cannot_be_trained_is_refused(base, lora, words):
    with pytest.raises(ArenoError, match=words):
        opened(base(UNTIED), lora={"rank": 2} | lora).init()
