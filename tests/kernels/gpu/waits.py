"""The host waits for the GPU only where it must. These tests read no values, so the null GPU runs
them as a real one does."""

import warnings
from contextlib import contextmanager

import pytest
import torch

from areno import Trainer
from areno.api import ArenoConfig, SamplingParams, TrainSequence, dpo_loss_fn, gspo_loss_fn
from areno.engine import sampler
from areno.learner.passes import Passes

pytestmark = pytest.mark.needs_gpu

PROMPTS = [[*range(20, 31)], [*range(20, 26), 9]]


@contextmanager
def waits_noted():
    """Yields a list that grows whenever the host waits, unless it waits for an event."""
    with warnings.catch_warnings(record=True) as noted:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield noted
        finally:
            torch.cuda.set_sync_debug_mode("default")


def opened(folder):
    runtime = {"device": "cuda", "dtype": "float32", "kv_block_size": 4, "max_cache_tokens": 256}
    config = ArenoConfig(runtime=runtime, seed=0, max_running_prompts=4)
    return Trainer(1, folder, custom_config=config)


def test_a_read_by_the_host_is_noticed():
    value = torch.ones(1, device="cuda")
    for read in (float, bool, torch.Tensor.cpu, torch.Tensor.nonzero, lambda x: x[x > 0]):
        with waits_noted() as waits:
            read(value)
            assert waits


@pytest.mark.parametrize(
    ("name", "sampling"),
    [("qwen3", {"top_p": 0.9}), ("qwen3.5-moe-text", {"greedy": True}), ("nemotron", {})],
)
def test_a_decode_step_waits_once_with_the_next_one_queued(
    byte_ckpt, family, monkeypatch, name, sampling
):
    calls, begin, end = [], sampler.PendingOutput.__init__, sampler.PendingOutput.wait
    monkeypatch.setattr(
        sampler.PendingOutput, "__init__", lambda *a: calls.append("queue") or begin(*a)
    )
    monkeypatch.setattr(
        sampler.PendingOutput, "wait", lambda self: calls.append("wait") or end(self)
    )
    with opened(byte_ckpt if name == "qwen3" else family(name, True)) as trainer:
        engine = trainer._driver.engine
        engine.submit(PROMPTS[1], SamplingParams(max_new_tokens=9, ignore_eos=True, **sampling))
        while not engine.step():
            pass
        engine.step()
        calls.clear()
        with waits_noted() as waits:
            assert [len(engine.step()) for _ in range(2)] == [1, 1]
        assert [f"{each.filename}:{each.lineno}" for each in waits] == []
    assert calls == ["queue", "wait"] * 2 and engine._ahead is None


@pytest.mark.parametrize("loss_fn", [gspo_loss_fn, dpo_loss_fn], ids=["gspo", "dpo"])
def test_an_update_does_not_wait_between_its_micro_batches(byte_ckpt, monkeypatch, loss_fn):
    params = SamplingParams(max_new_tokens=3, ignore_eos=True, top_p=0.99)
    with opened(byte_ckpt) as trainer:
        rows = [
            TrainSequence.from_rollout(result.prompt_tokens, sequence, 1.0)
            for result in trainer.rollout_token_batch(PROMPTS, 4, params)
            for sequence in result.sequences
        ]
        for row in rows:
            row.ref_logprobs = row.logprobs
        waited, forward = [], Passes.forward
        with waits_noted() as waits:
            monkeypatch.setattr(
                Passes, "forward", lambda *a: waited.append(len(waits)) or forward(*a)
            )
            trainer.train(rows, loss_fn, mini_bs=2)
    assert len(waited) == 4 and len(set(waited)) == 1
