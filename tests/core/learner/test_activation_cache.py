"""An update reads the products that its rollout made, and gets the gradients of recomputation."""

import random
from unittest.mock import patch

import pytest
import torch
import transformers

from areno.api import SamplingParams, TrainSequence, grpo_loss_fn
from areno.nn.activation_cache import ActivationCache
from areno_kernels.cpu import linear
from areno_models_common import decoder
from helpers import architectures, families
from helpers.commands import lines, succeeds
from helpers.marks import slow
from helpers.trainers import opened


def sampled_rows(trainer, seed=0):
    rng = random.Random(seed)
    system = rng.choices(range(3, 40), k=21)
    prompts = [system + rng.choices(range(3, 40), k=count) for count in (1, 14)]
    params = SamplingParams(max_new_tokens=12, ignore_eos=True, seed=seed)
    return [
        TrainSequence.from_rollout(result.prompt_tokens, each, rng.gauss())
        for result in trainer.rollout_token_batch(prompts, 6, params)
        for each in result.sequences
    ]


def two_updates(folder, capacity, loss_fn=grpo_loss_fn, **settings):
    """Returns each update's metrics, and the weights and AdamW's sums of gradients after both."""
    with opened(folder, **{"dtype": "float32", "optimizer": {"lr": 1e-2}, **settings}) as trainer:
        worker = trainer._driver.local
        trainer._driver.engine.drafter = None  # a wrong draft may take a full cache's last row
        if capacity is not None:
            worker.executor.kept.resize(capacity)
        metrics = [trainer.train(sampled_rows(trainer, n), loss_fn, mini_bs=None) for n in (0, 1)]
        moments = worker.learners["actor"].optimizer.moments
        return metrics, [
            each.clone()
            for parameter, own in moments.items()
            for _, exp_avg, _ in own.chunks(1)
            for each in (parameter, exp_avg)
        ]


CASES = {
    "full": {},
    "LoRA": {"lora": {"rank": 3}},
    "bf16": {"dtype": "bfloat16"},
    "bf16 LoRA": {"dtype": "bfloat16", "lora": {"rank": 3}},
    "small micro-batches": {"runtime": {"micro_batch_tokens": 50}},
    "eager decoding": {"runtime": {"eager_decode": True, "kv_block_size": 5}},
    "recomputed layers": {"runtime": {"activation_checkpointing": True}},
    "preempted requests": {"runtime": {"max_cache_tokens": 96}},
    "a plain loss": {"loss_fn": lambda pack, logprobs: grpo_loss_fn(pack, logprobs)},
}


@pytest.mark.parametrize("name", ["qwen2", slow("qwen3-moe")])
@pytest.mark.parametrize("case", CASES)
def test_updates_have_the_bits_of_recomputation(checkpoints, family, name, case):
    folder = family(name) if "moe" in name else checkpoints(name)
    recomputed, expected = two_updates(folder, 0, **CASES[case])
    assert not any(update["reused_tokens"] for update in recomputed)
    for capacity in (1000, 110):
        metrics, found = two_updates(folder, capacity, **CASES[case])
        assert all(map(torch.equal, found, expected))
        for update in metrics:
            assert update["logprob_gap_max"] == 0
            assert update["reused_tokens"] == min(capacity, update["computed_tokens"])


@pytest.mark.parametrize("case", ["LoRA", "bf16", "small micro-batches"])
def test_large_micro_batches_recompute_layers_only_from_kept_products(ckpt, monkeypatch, case):
    _, expected = two_updates(ckpt, 0, **CASES[case])
    monkeypatch.setattr("areno.trainer.memory_plan._MAX_SAVED_BYTES_WITH_CACHE", 0)
    for capacity in (0, 1000):
        with patch(
            "areno_models_common.decoder.recomputed", wraps=decoder.recomputed
        ) as recomputed:
            _, found = two_updates(ckpt, capacity, **CASES[case])
        assert recomputed.called == bool(capacity)
        assert all(map(torch.equal, found, expected))


def test_only_the_checked_row_is_projected_again(ckpt, monkeypatch):
    with opened(ckpt, dtype="float32") as trainer:
        rows, projected, project = sampled_rows(trainer), [], linear._project
        watched = trainer._driver.local.model.layers[0].mlp.down.weight

        def counting(x, weight):
            projected.extend([len(x)] * (weight is watched))
            return project(x, weight)

        monkeypatch.setattr(linear, "_project", counting)
        trainer.train(rows, grpo_loss_fn, mini_bs=None)
        assert projected == [len(rows[0].tokens) - 1]
        # The update has changed the weights, so nothing kept may serve another.
        assert trainer.train(rows, grpo_loss_fn, mini_bs=None)["reused_tokens"] == 0


def test_the_gap_comes_from_a_pass_that_reads_nothing_kept(ckpt):
    with opened(ckpt, dtype="float32") as trainer:
        rows = sampled_rows(trainer)
        trainer._driver.local.model.layers[0].mlp.down.weight.data.mul_(1.01)
        metrics = trainer.train(rows, grpo_loss_fn, mini_bs=None)
    assert metrics["logprob_gap_max"] > 1e-5 and metrics["reused_tokens"] == 0


def test_a_layer_that_is_not_batch_invariant_ends_the_keeping(ckpt, caplog):
    with opened(ckpt, dtype="float32") as trainer:
        worker = trainer._driver.local
        norm = worker.model.layers[-1].mixer_norm
        norm.register_forward_hook(lambda _, __, y: y * (1 + 1e-6 * len(y)))
        for seed in (0, 1):
            metrics = trainer.train(sampled_rows(trainer, seed), grpo_loss_fn, mini_bs=None)
            assert metrics["reused_tokens"] == worker.executor.kept.capacity == 0
    assert sum("none will be reused" in message for message in caplog.messages) == 1


VARIED = ["qwen3.5-moe-text", "gemma4-text", "ling3", "ling2.5", "nemotron"]
HOSTED = ["GraniteForCausalLM", "GPT2LMHeadModel", "MixtralForCausalLM"]


@pytest.mark.parametrize(
    ("name", "case"),
    [
        (name, case) if name in VARIED + HOSTED and case == "LoRA" else slow(name, case)
        for name in (*families.FAMILIES, *HOSTED)
        for case in ("LoRA", "full", "bf16", "small micro-batches")
    ],
)
def test_every_family_and_the_fallback_are_exact_and_reuse(family, tmp_path, name, case):
    folder = architectures.save(tmp_path, name) if name in HOSTED else family(name)
    _, expected = two_updates(folder, 0, **CASES[case])
    metrics, found = two_updates(folder, None, **CASES[case])
    for update in metrics:
        assert update["logprob_gap_max"] == 0
        assert update["reused_tokens"] == update["computed_tokens"]
    assert all(map(torch.equal, found, expected))


def test_a_layer_that_declares_nothing_keeps_nothing(ckpt, monkeypatch):
    monkeypatch.setattr("areno_models_common.dense.Block", type("Own", (decoder.Block,), {}))
    with opened(ckpt, dtype="float32") as trainer:
        assert trainer._driver.local.executor.kept.capacity == 0


def test_the_fallback_keeps_nothing_if_its_models_code_multiplies_by_itself(tmp_path, monkeypatch):
    mlp = transformers.models.mistral.modeling_mistral.MistralMLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x @ torch.eye(x.shape[-1])))
    folder = architectures.save(tmp_path, "MistralForCausalLM", rms_norm_eps=2e-6)  # a new trace
    with opened(folder, dtype="float32") as trainer:
        assert trainer._driver.local.executor.kept.capacity == 0


def test_rows_that_replay_older_experts_get_the_gradient_of_recomputation(family):
    def last_norm(capacity):
        with opened(family("qwen3-moe"), dtype="float32", optimizer={"lr": 1e-2}) as trainer:
            trainer._driver.local.executor.kept.resize(capacity)
            older = sampled_rows(trainer)
            metrics = trainer.train(older, grpo_loss_fn, mini_bs=None)
            assert bool(metrics["reused_tokens"]) == bool(capacity)
            rows = sampled_rows(trainer) + older
            return trainer.train(rows, grpo_loss_fn, mini_bs=None)["grad_norm"]

    assert last_norm(1000) == last_norm(0)


def test_a_critics_warm_up_does_not_fill_the_store(project, monkeypatch):
    claim, rows = ActivationCache.claim, []
    monkeypatch.setattr(ActivationCache, "claim", lambda *a: rows.append(claim(*a)) or rows[-1])
    flags = "--algo ppo --critic-warmup-steps 2 --max-steps 3 --reward-in-process"
    succeeds(f"run recipe.toml {flags}")
    assert rows.count(1) == 3


def test_a_run_keeps_nothing_of_an_evaluation(project, monkeypatch):
    claimed = []
    monkeypatch.setattr(
        "areno.nn.activation_cache.ActivationCache.claim", lambda _, key: claimed.append(key) or 0
    )
    counts = []
    for flags in ("--save-path first", "--save-path second --eval-dataset-path rows.jsonl"):
        succeeds(f"run recipe.toml --max-steps 1 --batch-size 2 --reward-in-process {flags}")
        counts.append(len(set(claimed)))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(("flags", "keeps"), [("", True), ("--activation-checkpointing", False)])
def test_a_run_reuses_its_rollout_unless_it_is_to_save_memory(project, flags, keeps):
    succeeds(f"run recipe.toml --max-steps 2 --reward-in-process {flags}")
    for step in lines("out/metrics.jsonl"):
        assert step["train/reused_tokens"] == keeps * step["train/computed_tokens"]
