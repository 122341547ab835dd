"""Drafts change no token, log-prob or weight."""

import random
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from areno.api import SamplingParams, TrainSequence, grpo_loss_fn
from areno.checkpoint.build import load_model
from areno.checkpoint.source import Source
from areno.engine.engine import Engine
from areno.engine.windows import WindowPool
from helpers.drafts import Guesser, always_drafting
from helpers.engines import finish, make_engine
from helpers.servers import CITY, HELLO, serving
from helpers.trainers import opened


@pytest.fixture(scope="module")
def models(checkpoints, family):
    return cache(lambda name: load_model(Source((family if "-" in name else checkpoints)(name))))


def spelt(tokens, _):
    return "".join(chr(97 + token % 7) for token in tokens)


def random_request(rng, stem, seed):
    cut = rng.choice([{}, {"top_k": 9}, {"top_p": 0.8}, {"greedy": True}, {"greedy": True}])
    ends = rng.choice([{}, {}, {"stop": ["ab"]}, {"stop_token_ids": [7, 9, 11]}])
    params = SamplingParams(seed=seed, max_new_tokens=rng.randint(1, 30), **cut, **ends)
    options = rng.choice([{}, {"top_logprobs": 2}, {"repetition_penalty": 1.5, "min_p": 0.05}])
    return (
        stem[: rng.choice([1, 20, 40])] + rng.choices([3, 4], k=rng.randint(0, 2)),
        params,
        options,
    )


def streams(engine, requests):
    ids = [engine.submit(prompt, params, **options) for prompt, params, options in requests]
    found = {each: [] for each in ids}
    while engine.busy:
        for out in engine.step():
            found[out.request_id].append((out.token, out.logprob, out.top_logprobs, out.result))
    return [*found.values()]


@pytest.mark.parametrize("name", ["qwen2", "qwen3-moe-sliding"])
@settings(max_examples=6)
@given(st.integers(0, 10**6))
def test_tokens_and_logprobs_have_the_same_bits_under_any_load(models, name, seed):
    rng, model = random.Random(seed), models(name)
    stem = rng.choices(range(3, 40), k=40)
    requests = [random_request(rng, stem, n) for n in range(rng.randint(1, 10))]
    requests.append((stem, SamplingParams(seed=seed, max_new_tokens=30), {}))

    def engine_of(pages, page, *sizes):
        engine = make_engine(model, pages, page, *sizes, decode=spelt)
        engine.scheduler.windows = WindowPool(9, 2 * pages, page) if "sliding" in name else None
        return engine

    expected = streams(engine_of(200, 4), requests)
    texts = [r[0] + [each[0] for each in own] for r, own in zip(requests, expected, strict=True)]
    page = rng.choice([1, 5, 16])
    pages = 75 // page + rng.choice([2, 200])  # with few, requests are preempted
    engine = engine_of(pages, page, rng.choice([1, 3, 16]), rng.choice([13, 512]))
    engine.drafter = guesser = Guesser(texts, seed)
    for _ in range(2):  # the second time, from the pages that drafts have filled
        assert streams(engine, requests) == expected
    turns = [(text, SamplingParams(seed=0, max_new_tokens=2), {}) for text in texts]
    assert streams(engine, turns) == streams(engine_of(200, 4), turns)
    assert 0 < guesser.accepted < guesser.drafted
    pool = engine.scheduler.pool
    free = [*(page.index for page in pool._idle), *pool._returned]
    assert pool.held == 0 and sorted(free) == [*range(pool.used)]


def test_right_drafts_save_passes_and_fill_the_prefix_cache(models):
    request = [([3, 4, 5], SamplingParams(greedy=True, max_new_tokens=30), {})]
    text = [3, 4, 5, *(each[0] for each in streams(make_engine(models("qwen2")), request)[0])]
    engine = make_engine(models("qwen2"))
    engine.drafter = guesser = Guesser([text])
    guesser._draft = lambda tokens: text[len(tokens) :][:9]
    streams(engine, request)
    assert next(engine._passes) == 1 + 3 and engine.computed_tokens == len(text) - 1
    engine.submit(text, SamplingParams(max_new_tokens=1))
    finish(engine)
    assert engine.computed_tokens == len(text)


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 3}, "runtime": {"quantize": "int8"}}])
@pytest.mark.parametrize("name", ["qwen2", "qwen3-moe"])
def test_grpo_gives_the_same_weights_and_reuses_as_much(checkpoints, family, name, settings):
    folder, known = (family if "-" in name else checkpoints)(name), []

    def trained(drafter):
        with opened(folder, optimizer={"lr": 1e-2}, **settings) as trainer:
            trainer._driver.engine.drafter = drafter
            for seed in range(3):
                params = SamplingParams(max_new_tokens=20, ignore_eos=True, seed=seed)
                rows = [
                    TrainSequence.from_rollout(result.prompt_tokens, each, n - 2.0)
                    for result in trainer.rollout_token_batch([[3, 4], [5] * 20], 4, params)
                    for n, each in enumerate(result.sequences)
                ]
                known.extend(row.tokens for row in rows)
                kept = len(trainer._driver.local.executor.kept._rows)
                metrics = trainer.train(rows, grpo_loss_fn, mini_bs=None)
                assert metrics["reused_tokens"] == metrics["computed_tokens"]
                assert kept <= 22 + 8 * 19 + 9  # only the last pass's wrong drafts are left
            return [each.clone() for each in trainer._driver.local.trained_weights()]

    expected, guesser = trained(None), Guesser(known)
    assert all(map(torch.equal, trained(guesser), expected))
    assert 0 < guesser.accepted < guesser.drafted


def test_a_grammar_and_penalties_see_the_drafted_tokens(byte_ckpt, monkeypatch):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    asked = {"model": "m", "messages": HELLO, "seed": 1, "n": 4, "max_tokens": 60, "logprobs": True}
    kinds = [{"response_format": schema}, {"frequency_penalty": 2, "extra_body": {"min_tokens": 9}}]
    known, abort = [], Engine.abort

    def noting(engine, request_id):
        if request := engine._requests.get(request_id):
            known.append(request.sequence.tokens)
        abort(engine, request_id)

    monkeypatch.setattr(Engine, "abort", noting)
    with serving(byte_ckpt) as client:
        expected = [client.chat.completions.create(**asked, **each).choices for each in kinds]
        for each, choices in zip(kinds, expected, strict=True):
            always_drafting(monkeypatch, guesser := Guesser(known))
            assert client.chat.completions.create(**asked, **each).choices == choices
            assert guesser.accepted > 20
            monkeypatch.undo()
