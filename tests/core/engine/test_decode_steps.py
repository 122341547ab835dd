"""Decode steps are recorded and replayed on the CPU, as CUDA graphs are on a GPU."""

import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from areno import Trainer
from areno.api import ArenoConfig, SamplingParams
from areno.engine.batches import bucket
from areno.engine.engine import Engine
from areno.engine.executor import Executor
from areno.engine.pages import PagePool
from areno.engine.scheduler import Scheduler
from areno.nn.layers import GatedMLP
from areno_kernels.cpu.replay import Recordings
from helpers import tiny
from helpers.engines import PROMPT, captured_sizes, generate, make_engine, mixed_requests


def eager_engine(model):
    return Engine(model, Executor(model, eager_decode=True), Scheduler(PagePool(200, 4), 16, 512))


@pytest.fixture
def captures(monkeypatch):
    return captured_sizes(monkeypatch, Recordings)


def test_buckets_are_few_and_waste_little():
    sizes = [bucket(batch) for batch in range(1, 513)]
    assert all(batch <= size < 2 * batch for batch, size in enumerate(sizes, 1))
    assert len(set(sizes)) == 24


def test_a_replayed_step_runs_no_python_of_the_models_and_gives_the_same_bits(ckpt, captures):
    model, passes = tiny.ours(ckpt), []
    expected = generate(eager_engine(model), mixed_requests())
    assert not captures
    model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    assert generate(make_engine(model), mixed_requests()) == expected
    assert len(captures) == len(set(captures)) > 2 and len(passes) <= len(captures) + 3


def test_the_first_capture_can_bring_every_smaller_one(ckpt, captures):
    model = tiny.ours(ckpt)
    engine = make_engine(model)
    engine._executors._steps.captures_smaller = True
    generate(engine, [(PROMPT, SamplingParams(max_new_tokens=2, ignore_eos=True))] * 12)
    assert captures == [16, 8, 4, 2, 1]
    assert generate(engine, mixed_requests()) == generate(eager_engine(model), mixed_requests())
    assert len(captures) == 5


@pytest.mark.parametrize("name", ["qwen3.5-moe-text", "gemma4-text", "ling3"])
def test_states_windows_and_routes_replay_and_run_ahead(family, name, captures, caplog):
    found = []
    for eager in (True, False):
        config = ArenoConfig(runtime={"eager_decode": eager, "kv_block_size": 4})
        with Trainer(1, family(name, True), custom_config=config) as trainer:
            trainer._driver.engine.runs_ahead = not eager
            trainer._driver.local.executor._steps.captures_smaller = not eager
            params = SamplingParams(max_new_tokens=20, seed=0, stop_token_ids=[*range(50)])
            first = trainer.rollout_token_batch([[*range(300, 311)]], 6, params)[0]
            turns = [first.prompt_tokens + each.resp_tokens + [9] for each in first.sequences]
            results = [first, *trainer.rollout_token_batch(turns, 1, params)]
            found.append([sequence for result in results for sequence in result.sequences])
    for eager, replayed in zip(*found, strict=True):
        assert (replayed.resp_tokens, replayed.draws) == (eager.resp_tokens, eager.draws)
        assert replayed.resp_logprobs == pytest.approx(eager.resp_logprobs, abs=1e-5)
    assert captures and not caplog.messages


def test_a_recording_outlives_an_update_but_not_a_move_of_the_cache(ckpt, captures):
    model, request = tiny.ours(ckpt), [(PROMPT, SamplingParams(seed=0, ignore_eos=True))]
    engine = make_engine(model)
    before = generate(engine, request)
    model.layers[0].mixer.qkv.weight.data.mul_(-1.5)
    engine.scheduler.restart()  # the cache's memory stays where it is
    after = generate(engine, request)
    assert captures == [1] and before != after == generate(eager_engine(model), request)

    old = engine._executors._cache  # while it is held, the next must lie elsewhere
    engine.drop_cache()
    for stores in old.stores.values():
        for store in stores:
            store.data.fill_(torch.nan)
    assert generate(engine, request) == after and captures == [1, 1]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: float(x[0, 0]),
        lambda x: x[0].tolist()[0],
        lambda x: len(x[x > 0]) / x.numel(),
        lambda x: torch.tensor(float(len(x))),
    ],
)
def test_a_layer_that_reads_values_on_the_host_is_not_replayed(ckpt, monkeypatch, caplog, read):
    forward = GatedMLP.forward
    monkeypatch.setattr(GatedMLP, "forward", lambda self, x: forward(self, x) * read(x))
    model, request = tiny.ours(ckpt), [(PROMPT, SamplingParams(seed=0, ignore_eos=True))]
    assert generate(make_engine(model), request) == generate(eager_engine(model), request)
    assert caplog.text.count("Decoding eagerly") == 1


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_running_ahead_changes_no_reply(ckpt, seed):
    rng, model = random.Random(seed), tiny.ours(ckpt)
    stops = {"stop_token_ids": rng.sample(range(tiny.VOCAB), 4)}
    requests = [(prompt, params.model_copy(update=stops)) for prompt, params in mixed_requests()]
    expected = generate(eager_engine(model), requests)
    engine = make_engine(
        model, rng.choice([16, 25, 200]), 4, rng.randint(1, 9), rng.choice([7, 99])
    )
    engine.runs_ahead, waiting, results, was_ahead = True, list(requests), {}, False
    while waiting or engine.busy:
        action = rng.random()
        if action < 0.2 and waiting:
            engine.submit(*waiting.pop(0))
        elif action < 0.22:
            engine.drop_cache()
        elif action < 0.24:
            engine.abort(rng.randrange(len(requests)))
        else:
            results |= {event.request_id: event.result for event in engine.step() if event.result}
            was_ahead |= engine._ahead is not None
    assert was_ahead and results and results == {index: expected[index] for index in results}
    assert engine.scheduler.pool.held == 0
    # The cache has each token that was planned before it was known.
    for index, result in results.items():
        turn = [
            (
                requests[index][0] + result.resp_tokens + [5],
                SamplingParams(max_new_tokens=1, seed=0),
            )
        ]
        assert generate(engine, turn) == generate(eager_engine(model), turn)


def test_the_ranks_of_a_replica_capture_again_together_if_one_cache_moves(ckpt, captures):
    model, request = tiny.ours(ckpt), [(PROMPT, SamplingParams(seed=0, ignore_eos=True))]
    engine = make_engine(model)
    for has_moved_elsewhere, expected in ((False, [1]), (False, [1]), (True, [1, 1])):
        model.tp = SimpleNamespace(size=1, fan_out=lambda x: x)
        model.tp.objects = lambda own, other=has_moved_elsewhere: [own, other]
        engine.restarts += 1  # this rank's cache stays where it is
        generate(engine, request)
        assert captures == expected
