"""Whole runs on a second device match the CPU's. With no GPU, the device is simulated.

That changes torch for good, so run no other file in the same process.
"""

import math
import os
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import transformers

from areno import Trainer
from areno.api import (
    ArenoConfig,
    ArenoError,
    SamplingParams,
    TrainSequence,
    grpo_loss_fn,
)
from areno.api.rewards import compute_group_advantages
from areno.api.roles import ModelRole
from areno.learner.loss import Loss
from areno.trainer import roles
from areno_kernels.gpu.graphs import CudaGraphs
from areno_models_common import decoder
from helpers.engines import captured_sizes
from helpers.triton_sources import every_kernel

IS_REAL = os.environ["TEST_DEVICE"] == "cuda"
if not IS_REAL:
    from helpers import simulated

    pytestmark = pytest.mark.must_run  # the simulation needs no hardware, so a skip is a fault

PROMPTS = [[*range(20, 31)], [*range(20, 26), 9]]
LONG = [*range(12, 47)] * 2
EVERY_KIND_OF_ADAPTER = {
    "rank": 2,
    "target_modules": ["all-linear", "gate"],
    "modules_to_save": ["input_layernorm"],
    "trainable_tokens": ["a"],
}


@pytest.fixture
def gpu(monkeypatch):
    with nullcontext() if IS_REAL else simulated.as_the_gpu(monkeypatch):
        yield


def opened(folder, device, **settings):
    runtime = {"device": device, "dtype": "float32", "kv_block_size": 4, "max_cache_tokens": 256}
    runtime |= settings.pop("runtime", {})
    config = ArenoConfig(runtime=runtime, seed=0, max_running_prompts=4, **settings)
    return Trainer(1, folder, custom_config=config)


def grpo_step(folder, device, params, prompts=PROMPTS, **settings):
    optimizer = {"lr": 0, "betas": (0, 0)} | settings.pop("optimizer", {})
    with opened(folder, device, optimizer=optimizer, **settings) as trainer:
        results = trainer.rollout_token_batch(prompts, 2, params)
        rows = [
            TrainSequence.from_rollout(result.prompt_tokens, sequence, advantage)
            for result in results
            for sequence, advantage in zip(result.sequences, (1.0, -0.5), strict=True)
        ]
        metrics = trainer.train(rows, grpo_loss_fn)
        # With no momentum, the first moment is the gradient.
        moments = trainer._driver.local.learners["actor"].optimizer.moments.values()
        means = [mean.cpu().clone() for each in moments for _, mean, _ in each.chunks(1)]
        return rows, metrics, torch.cat(means)


@pytest.mark.parametrize(
    ("name", "sampling", "settings"),
    [
        ("qwen3", {"temperature": 0.8}, {}),
        ("qwen3", {"top_k": 20, "top_p": 0.9}, {"lora": {"rank": 2}}),
        # So long a prompt splits decode's attention, and takes NF4 through cuBLAS.
        ("qwen3", {}, {"lora": {"rank": 2}, "runtime": {"quantize": "nf4"}, "prompts": [LONG]}),
        ("qwen3-moe", {}, {"lora": EVERY_KIND_OF_ADAPTER, "runtime": {"quantize": "nf4"}}),
        ("qwen3.5-moe-text", {}, {"optimizer": {"state_offload": "cpu"}}),
        ("gemma4-text", {}, {"runtime": {"activation_checkpointing": True}}),
        ("nemotron", {}, {}),
        ("qwen3-moe", {}, {"runtime": {"model_impl": "transformers"}, "router_aux_loss_coef": 1}),
        ("ling3", {"top_p": 0.95}, {"runtime": {"eager_decode": True}}),
    ],
)
def test_a_grpo_step_is_the_cpus(gpu, ckpt, family, name, sampling, settings):
    folder = ckpt if name == "qwen3" else family(name, True)
    params = SamplingParams(max_new_tokens=4, ignore_eos=True, seed=0, **sampling)
    (rows, metrics, gradient), (expected_rows, _, expected) = (
        grpo_step(folder, device, params, **settings) for device in ("cuda", "cpu")
    )
    for row, wanted in zip(rows, expected_rows, strict=True):
        assert (row.tokens, row.draws) == (wanted.tokens, wanted.draws)
        assert row.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)
    assert metrics["logprob_gap_max"] < 1e-4
    assert (gradient - expected).norm() < 1e-4 * expected.norm() > 0


def test_offloading_the_layers_inputs_changes_no_gradient(gpu, ckpt, monkeypatch):
    params, offloaded = SamplingParams(max_new_tokens=4, ignore_eos=True, seed=0), []
    *_, expected = grpo_step(ckpt, "cuda", params)
    plan, offload = roles.plan_memory, decoder.save_on_cpu

    def cramped(*arguments):
        roomy = plan(*arguments)
        return replace(roomy, limits=replace(roomy.limits, recompute_above=0, offload_above=0))

    monkeypatch.setattr(roles, "plan_memory", cramped)
    monkeypatch.setattr(decoder, "save_on_cpu", lambda: offloaded.append(1) or offload())
    *_, gradient = grpo_step(ckpt, "cuda", params)
    assert offloaded and (gradient - expected).norm() < 1e-5 * expected.norm()


def test_the_other_roles_losses_and_checkpoints_match_the_cpus(gpu, ckpt, tmp_path):
    row = TrainSequence(tokens=PROMPTS[0], prompt_len=6, returns=[1.0] * 11, scalar_advantage=1)
    found = []
    for device in ("cuda", "cpu"):
        with opened(
            ckpt, device, optimizer={"lr": 1e-3, "adam_8bit": True, "state_offload": "cpu"}
        ) as trainer:
            others = ModelRole("ref", str(ckpt)), ModelRole("critic", str(ckpt), trainable=True)
            trainer.ensure_roles({role.name: role for role in others})
            plain = trainer.train(
                [row], lambda pack, logprobs: (logprobs * pack["packed_advantages"]).sum()
            )
            curious = trainer.train(
                [row], Loss(lambda batch: batch.sequence_mean(batch.entropy), needs_entropy=True)
            )
            critic = trainer.train_values("critic", [row])
            trainer.save_checkpoint(tmp_path / device)
            scores = (
                trainer.score_logprobs("ref", [row])[0] + trainer.score_values("critic", [row])[0]
            )
        with opened(tmp_path / device, "cpu") as saved:
            scores += saved.score_logprobs("actor", [row])[0]
        found.append([plain["grad_norm"], curious["loss"], critic["grad_norm"], *scores])
    assert found[0] == pytest.approx(found[1], rel=1e-3, abs=1e-3)


def sampled_rows(trainer, prompts=PROMPTS, **sampling):
    params = SamplingParams(ignore_eos=True, **{"max_new_tokens": 3} | sampling)
    return [
        TrainSequence.from_rollout(result.prompt_tokens, sequence, 1.0)
        for result in trainer.rollout_token_batch(prompts, 2, params)
        for sequence in result.sequences
    ]


@pytest.fixture
def captures(monkeypatch):
    return captured_sizes(monkeypatch, CudaGraphs)


def test_each_graph_is_captured_once_and_follows_the_updates(gpu, ckpt, captures):
    with opened(ckpt, "cuda", optimizer={"lr": 0.01}, lora={"rank": 2}) as trainer:
        for _ in range(3):
            metrics = trainer.train(sampled_rows(trainer, PROMPTS[1:]), grpo_loss_fn)
            assert metrics["logprob_gap_max"] < 1e-4
    assert sorted(captures) == [1, 2]


def test_decoding_rows_stay_on_their_graph_while_a_prompt_is_prefilled(gpu, ckpt):
    found, params = [], SamplingParams(max_new_tokens=6, ignore_eos=True, seed=0)
    for device in ("cpu", "cuda"):
        with opened(ckpt, device) as trainer:
            engine, passes, outputs = trainer._driver.engine, [], []
            engine.submit(PROMPTS[0], params)
            outputs += engine.step() + engine.step()
            engine.model.register_forward_pre_hook(lambda _, x, own=passes: own.append(len(x[0])))
            engine.submit([7, 8, 9], params.model_copy(update={"max_new_tokens": 1}))
            while engine.busy:
                outputs += engine.step()
        found.append(sorted((output.request_id, output.token) for output in outputs))
    assert found[0] == found[1] and passes == [3]


def test_the_smallest_top_p_keeps_the_best_token(gpu, ckpt):
    with opened(ckpt, "cuda") as trainer:
        least, greedy = (
            sampled_rows(trainer, PROMPTS[1:], max_new_tokens=1, **settings)[0].tokens
            for settings in ({"top_p": 1e-50}, {"greedy": True})
        )
    assert least == greedy


def test_the_optimizers_state_is_allocated_at_load(gpu, ckpt):
    with opened(ckpt, "cuda", runtime={"dtype": "float16"}) as trainer:
        optimizer = trainer._driver.local.learners["actor"].optimizer
        assert vars(optimizer).keys() >= {"moments", "masters"}
        assert all(parameter.grad is not None for parameter in optimizer.parameters)


def test_a_model_learns_in_fp16_and_survives_an_overflow(gpu, ckpt, tmp_path):
    params, rewards = SamplingParams(max_new_tokens=1, ignore_eos=True), []
    settings = {"runtime": {"dtype": "float16"}, "optimizer": {"lr": 0.01}}
    with opened(ckpt, "cuda", **settings) as trainer:
        optimizer = trainer._driver.local.learners["actor"].optimizer
        optimizer.loss_scale.value = 2.0**24
        for _ in range(6):
            (result,) = trainer.rollout_token_batch([[3]], 16, params)
            own = [float(each.resp_tokens[0] % 4 == 0) for each in result.sequences]
            pairs = zip(result.sequences, compute_group_advantages(own), strict=True)
            rows = [TrainSequence.from_rollout([3], *pair) for pair in pairs]
            metrics = trainer.train(rows, grpo_loss_fn, mini_bs=None)
            rewards.append(sum(own) / 16)
        assert trainer.weight_version == 6 and 1 < metrics["loss_scale"] < 2**24
        # The second loss is finite, but its gradient is not at any scale.
        for terms in (lambda x: x * math.nan, lambda x: (x - x.detach()).abs().sqrt()):
            with pytest.raises(ArenoError, match="not finite"):
                trainer.train(rows[:1], Loss(lambda batch, terms=terms: terms(batch.logprobs)))
            assert optimizer.loss_scale.value == metrics["loss_scale"]
        trainer.save_checkpoint(tmp_path)
    assert rewards[0] < 0.5 and rewards[-1] > 0.8
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.float16


def test_scaling_keeps_an_fp16_gradient_that_would_round_to_zero(gpu, ckpt):
    row, norms = TrainSequence(tokens=PROMPTS[0]), []
    for device, dtype in (("cuda", "float16"), ("cpu", "float32")):
        with opened(ckpt, device, runtime={"dtype": dtype}) as trainer:
            norms.append(
                trainer.train([row], Loss(lambda batch: 1e-7 * batch.logprobs))["grad_norm"]
            )
    assert norms[0] == pytest.approx(norms[1], rel=0.01)


@pytest.mark.skipif(IS_REAL, reason="it reads the simulated device's log")
def test_a_top_p_updates_launches_do_not_grow_with_its_tokens(gpu, family, monkeypatch):
    launches, queue, counts = [], simulated.queue, []
    monkeypatch.setattr(simulated, "queue", lambda *a: launches.append(a[0]) or queue(*a))
    with opened(family("qwen3-moe", True), "cuda") as trainer:
        for tokens in (3, 3, 6):
            rows = sampled_rows(trainer, PROMPTS[1:], max_new_tokens=tokens, top_p=0.99)
            assert all(isinstance(draw.kept, int) for row in rows for draw in row.draws)
            launches.clear()
            trainer.train(rows, grpo_loss_fn)
            counts.append(len(launches))
    assert counts[1] == counts[2]


@pytest.mark.skipif(IS_REAL, reason="it reads the simulated device's log")
def test_the_runs_above_launched_every_kernel():
    assert simulated.launched == every_kernel()
