"""Whole runs on a second device match the CPU's. With no GPU, the device is simulated.

That changes torch for good, so run no other file in the same process.
"""

import os
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch

from areno import Trainer
from areno.api import ArenoConfig, SamplingParams, TrainSequence, grpo_loss_fn
from areno.api.roles import ModelRole
from areno.engine import sampler
from areno.learner.loss import Loss
from helpers.triton_sources import every_kernel

IS_REAL = os.environ["TEST_DEVICE"] == "cuda"
if not IS_REAL:
    from helpers import simulated

    pytestmark = pytest.mark.must_run  # the simulation needs no hardware, so a skip is a fault

PROMPTS = [[*range(20, 31)], [*range(20, 26), 9]]


@pytest.fixture
def gpu(monkeypatch):
    with nullcontext() if IS_REAL else simulated.as_the_gpu(monkeypatch):
        yield


@contextmanager
def waits_noted():
    """Everything that makes the host wait, apart from events."""
    if not IS_REAL:
        simulated.waits.clear()
        yield simulated.waits
        return
    noted = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield noted
        finally:
            torch.cuda.set_sync_debug_mode("default")
    noted += [
        f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)
    ]


def opened(folder, device, **settings):
    runtime = {"device": device, "dtype": "float32", "kv_block_size": 4, "max_cache_tokens": 256}
    runtime |= settings.pop("runtime", {})
    config = ArenoConfig(runtime=runtime, seed=0, max_running_prompts=4, **settings)
    return Trainer(1, folder, custom_config=config)


def grpo_step(folder, device, params, **settings):
    optimizer = {"lr": 0, "betas": (0, 0)} | settings.pop("optimizer", {})
    with opened(folder, device, optimizer=optimizer, **settings) as trainer:
        results = trainer.rollout_token_batch(PROMPTS, 2, params)
        rows = [
            TrainSequence.from_rollout(result.prompt_tokens, sequence, advantage)
            for result in results
            for sequence, advantage in zip(result.sequences, (1.0, -0.5), strict=True)
        ]
        metrics = trainer.train(rows, grpo_loss_fn)
        # With no momentum, the first moment is the gradient.
        moments = trainer._driver.local.learners["actor"].optimizer.moments.values()
        return rows, metrics, torch.cat([each.tensors()["mean"].cpu() for each in moments])


@pytest.mark.parametrize(
    ("name", "sampling", "settings"),
    [
        ("qwen3", {"temperature": 0.8}, {}),
        ("qwen3", {"top_k": 20, "top_p": 0.9}, {"lora": {"rank": 2}}),
        ("qwen3.5-moe-text", {}, {"optimizer": {"state_offload": "cpu"}}),
        ("gemma4-text", {}, {"runtime": {"activation_checkpointing": True}}),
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


@pytest.mark.parametrize(
    ("name", "sampling"), [("qwen3", {"top_p": 0.9}), ("qwen3.5-moe-text", {"greedy": True})]
)
def test_a_decode_step_waits_once_with_the_next_one_queued(
    gpu, ckpt, family, monkeypatch, name, sampling
):
    calls, begin, end = [], sampler.PendingOutputs.__init__, sampler.PendingOutputs.wait
    monkeypatch.setattr(
        sampler.PendingOutputs, "__init__", lambda *a: calls.append("queue") or begin(*a)
    )
    monkeypatch.setattr(
        sampler.PendingOutputs, "wait", lambda self: calls.append("wait") or end(self)
    )
    with opened(ckpt if name == "qwen3" else family(name, True), "cuda") as trainer:
        engine = trainer._driver.engine
        engine.submit(PROMPTS[1], SamplingParams(max_new_tokens=9, ignore_eos=True, **sampling))
        while not engine.step():
            pass
        engine.step()
        calls.clear()
        with waits_noted() as waits:
            assert [len(engine.step()) for _ in range(2)] == [1, 1]
    assert calls == ["queue", "wait"] * 2 and engine._ahead is None
    assert waits == ([] if IS_REAL else ["an event in wait"] * 2)


def test_mixed_devices_are_refused_and_host_reads_are_noticed(gpu, ckpt):
    with opened(ckpt, "cuda") as trainer:
        weight = trainer._driver.local.model.norm.weight.detach()
        with pytest.raises(RuntimeError, match="two devices"):
            weight + torch.ones(len(weight))
        for read in (float, bool, torch.Tensor.cpu, torch.Tensor.nonzero, lambda x: x[x > 0]):
            with waits_noted() as waits:
                read(weight[:1])
            assert waits


def test_the_other_roles_losses_and_checkpoints_match_the_cpus(gpu, ckpt, tmp_path):
    row = TrainSequence(tokens=PROMPTS[0], prompt_len=6, returns=[1.0] * 11, scalar_advantage=1)
    found = []
    for device in ("cuda", "cpu"):
        with opened(ckpt, device, optimizer={"lr": 1e-3, "adam_8bit": True}) as trainer:
            roles = ModelRole("ref", str(ckpt)), ModelRole("critic", str(ckpt), trainable=True)
            trainer.ensure_roles({role.name: role for role in roles})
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


@pytest.mark.skipif(IS_REAL, reason="it reads the simulated device's log")
def test_the_runs_above_launched_every_kernel():
    assert simulated.launched == every_kernel()
