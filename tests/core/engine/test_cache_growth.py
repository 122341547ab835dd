"""A cache that is mapped anew at every step is only as large as its sequences need."""

from unittest.mock import Mock

import pytest

from areno import Trainer
from areno.api import ArenoConfig, SamplingParams
from areno.engine.executor import PassTooLarge
from helpers import tiny
from helpers.engines import PROMPT, finish, generate, make_engine, mixed_requests

PAGE = 4


def growing(model, pages=10_000, **options):
    engine = make_engine(model, pages, PAGE, **options)
    engine.mapped_pages = 0
    return engine


def mapped(engine):
    return engine._executors._cache.size.slots["tokens"]


def unshared(count, prompt_length, new_tokens):
    params = SamplingParams(seed=0, max_new_tokens=new_tokens, ignore_eos=True)
    return [([first, *PROMPT[: prompt_length - 1]], params) for first in range(3, 3 + count)]


def test_the_cache_holds_what_the_running_sequences_can_fill(ckpt):
    engine = growing(tiny.ours(ckpt), max_running=3)
    for request in unshared(8, 8, 12):
        engine.submit(*request)
    engine.step()
    assert mapped(engine) == 3 * (8 + 12)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_the_pages_of_finished_sequences_are_used_again(ckpt, runs_ahead):
    model, requests = tiny.ours(ckpt), unshared(24, 8, 12)
    engine, fixed = growing(model, max_running=3), make_engine(model, 10_000, PAGE, max_running=3)
    engine.runs_ahead = fixed.runs_ahead = runs_ahead
    assert generate(engine, requests) == generate(fixed, requests)
    assert mapped(engine) == 3 * (8 + 12) and engine.computed_tokens == fixed.computed_tokens


def test_one_shortage_of_memory_does_not_keep_a_small_cache_small(ckpt, monkeypatch):
    engine = growing(tiny.ours(ckpt))
    for request in unshared(2, 8, 12):
        engine.submit(*request)
    with monkeypatch.context() as patch:
        patch.setattr(engine._executors, "run", Mock(side_effect=PassTooLarge()))
        engine.step()
    finish(engine)
    generate(engine, unshared(2, 8, 100))
    assert mapped(engine) == 2 * (8 + 100)


def test_the_size_outlasts_updates_and_slightly_longer_prompts(ckpt):
    engine, sizes = growing(tiny.ours(ckpt)), []
    for prompt_length in (8, 4, 12):
        for request in unshared(4, prompt_length, 24):
            engine.submit(*request)
        engine.step()
        sizes.append(mapped(engine))
        for request_id in [*engine._requests]:
            engine.abort(request_id)
        engine.publish()
    assert sizes == [4 * (8 + 24)] * 3

    generate(engine, unshared(8, 8, 24))
    assert mapped(engine) == 8 * (8 + 24)


def test_a_rollout_after_a_smaller_evaluation_grows_the_cache_at_once(ckpt):
    engine = growing(tiny.ours(ckpt))
    generate(engine, unshared(2, 4, 2) + unshared(1, 4, 60))
    for request in unshared(4, 4, 60):
        engine.submit(*request)
    engine.step()
    assert mapped(engine) == 4 * (4 + 60)


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("pages", [10_000, 21])
def test_requests_that_come_late_grow_the_cache_and_get_the_same_bits(ckpt, pages, runs_ahead):
    model, requests = tiny.ours(ckpt), unshared(1, 2, 9) + mixed_requests()
    engine, results, sizes = growing(model, pages), {}, []
    engine.runs_ahead = runs_ahead
    for request in requests:
        engine.submit(*request)
        results |= {each.request_id: each.result for each in engine.step() if each.result}
        sizes.append(mapped(engine))
    results |= finish(engine)
    assert [results[n] for n in range(len(requests))] == generate(make_engine(model), requests)
    assert sizes == sorted(sizes) and sizes[0] == 3 * PAGE < sizes[-1] <= pages * PAGE
    assert (engine.scheduler.preemptions > 0) == (pages == 21)


@pytest.mark.parametrize("name", ["qwen3.5-moe-text", "gemma4-text"])
def test_windows_and_states_grow_with_it(family, name):
    found, params = [], SamplingParams(max_new_tokens=20, seed=0, ignore_eos=True)
    for mapped_pages in (None, 0):
        config = ArenoConfig(runtime={"kv_block_size": PAGE})
        with Trainer(1, family(name, True), custom_config=config) as trainer:
            trainer._driver.engine.mapped_pages = mapped_pages
            first = trainer.rollout_token_batch([[*range(300, 311)]], 2, params)[0]
            turns = [first.prompt_tokens + each.resp_tokens + [9] for each in first.sequences]
            results = [first, *trainer.rollout_token_batch(turns, 2, params)]
            found.append([each.resp_tokens for result in results for each in result.sequences])
            slots = trainer._driver.local.executor._cache.size.slots
    assert found[0] == found[1]
    assert slots["window"] <= slots["tokens"] == 4 * (32 + 20)
