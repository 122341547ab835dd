import math
import random
from collections import Counter

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

import tiny
from areno.api import ArenoError, SamplingParams, Trainer
from areno.engine import sampler
from areno.engine.engine import Engine
from areno.engine.executor import Executor
from areno.engine.pages import PagePool
from areno.engine.scheduler import Scheduler

PROMPT = list(range(3, 40))


def make_engine(model, pages=200, page_size=4, max_running=16, max_batch_tokens=512, **options):
    return Engine(
        model,
        Executor(model),
        [Scheduler(PagePool(pages, page_size), max_running, max_batch_tokens)],
        **options,
    )


def sample(logits, params, uniforms):
    return sampler.read(sampler.sample(logits, params, uniforms), params)


def finish(engine):
    results = {}
    while engine.busy:
        results |= {event.request_id: event.result for event in engine.step() if event.result}
    return results


def generate(engine, requests):
    ids = [engine.submit(prompt, params) for prompt, params in requests]
    results = finish(engine)
    return [results[request_id] for request_id in ids]


def mixed_requests():
    rng = random.Random(0)
    return [
        (
            PROMPT[: rng.choice([1, 9, 18, 37])],
            SamplingParams(
                seed=seed, temperature=rng.choice([0.5, 1, 1.5]), max_new_tokens=rng.randint(1, 25)
            ),
        )
        for seed in range(12)
    ]


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_greedy_decoding_matches_transformers(checkpoints, variant, backend):
    folder = checkpoints(variant)
    engine = make_engine(tiny.ours(folder), max_batch_tokens=10)
    (output,) = generate(engine, [(PROMPT, SamplingParams(greedy=True, max_new_tokens=12))])
    assert output.resp_tokens == tiny.oracle_greedy(tiny.oracle(folder), PROMPT, 12)


def test_log_probs_match_transformers_under_chunking_sharing_and_preemption(ckpt, backend):
    engine, requests = make_engine(tiny.ours(ckpt), 18, max_batch_tokens=7), mixed_requests()
    reference = tiny.oracle(ckpt)
    for (prompt, params), output in zip(requests, generate(engine, requests), strict=True):
        expected = tiny.oracle_logprobs(reference, prompt + output.resp_tokens, params.temperature)
        assert output.resp_logprobs == pytest.approx(expected[len(prompt) - 1 :].tolist(), abs=1e-4)
    assert engine.schedulers[0].preemptions > 0
    assert engine.schedulers[0].pool.available == 18


def test_a_seeded_request_gets_the_same_bits_under_any_load(ckpt):
    model, requests = tiny.ours(ckpt), mixed_requests()
    alone = [generate(make_engine(model), [request])[0] for request in requests]
    assert generate(make_engine(model), requests) == alone
    assert generate(make_engine(model, 21, 3, 5, 6), requests) == alone


def test_p20_cached_state_belongs_to_one_weight_version(ckpt):
    model, params = tiny.ours(ckpt), SamplingParams(greedy=True, max_new_tokens=8)
    engine = make_engine(model)
    (old,) = generate(engine, [(PROMPT, params)])
    running = engine.submit(PROMPT, params)
    early = [event.token for _ in range(3) for event in engine.step()]

    model.layers[0].mixer.qkv.weight.data.mul_(-1.5)
    engine.publish()
    later = engine.submit(PROMPT, params)
    results = finish(engine)

    rest = params.model_copy(update={"max_new_tokens": 5})
    fresh, continued = generate(make_engine(model), [(PROMPT, params), (PROMPT + early, rest)])
    assert results[later].resp_logprobs == fresh.resp_logprobs != old.resp_logprobs
    assert results[running].resp_logprobs[3:] == continued.resp_logprobs
    assert [draw.weight_version for draw in results[running].draws] == [0] * 3 + [1] * 5


def test_an_interrupted_pass_leaves_no_false_cache(ckpt):
    model, params = tiny.ours(ckpt), SamplingParams(seed=0)
    engine = make_engine(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model.layers[1].register_forward_pre_hook(interrupt)
    request = engine.submit(PROMPT, params)
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    hook.remove()
    assert finish(engine)[request] == generate(make_engine(model), [(PROMPT, params)])[0]


def test_abort_frees_running_and_waiting_requests(ckpt):
    engine = make_engine(tiny.ours(ckpt), max_running=1)
    ids = [engine.submit(PROMPT, SamplingParams()) for _ in range(2)]
    engine.step()
    assert engine.schedulers[0].pool.available < 200
    for request_id in ids:
        engine.abort(request_id)
    assert (engine.busy, engine.step(), engine.schedulers[0].pool.available) == (False, [], 200)


def test_every_way_to_stop(own_ckpt):
    def rollout(**options):
        with Trainer(1, own_ckpt) as trainer:
            params = SamplingParams(seed=3, max_new_tokens=30, skip_special_tokens=False, **options)
            return trainer.rollout_token_batch([PROMPT], 1, params)[0].sequences[0]

    free = rollout(ignore_eos=True)
    assert (len(free.resp_tokens), free.finish_reason) == (30, "length")
    assert len(rollout(ignore_eos=True, max_context_len=40).resp_tokens) == 3

    stop = tiny.tokenizer().decode(free.resp_tokens[9:12])
    stopped = rollout(ignore_eos=True, stop=["never", stop])
    assert (stopped.resp_tokens, stopped.finish_reason) == (free.resp_tokens[:12], "stop")
    assert stopped.text == free.text[: free.text.index(stop)]

    token = free.resp_tokens[2]
    expected = free.resp_tokens[: free.resp_tokens.index(token) + 1]
    assert rollout(ignore_eos=True, stop_token_ids=[token]).resp_tokens == expected
    tiny.edit_json(own_ckpt / "generation_config.json", eos_token_id=[tiny.EOS, token])
    assert rollout().resp_tokens == expected


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ([], {}, "has 0 tokens"),
        ([999], {}, "vocabulary"),
        ([-1], {}, "vocabulary"),
        ([3] * 256, {}, "1 to 255"),
        ([3] * 9, {"max_prompt_len": 8}, "1 to 8"),
        ([3] * 9, {"max_new_tokens": 100}, "cache holds 40"),
        ([3], {"stop": "x"}, "need a tokenizer"),
    ],
)
def test_impossible_requests_are_refused(ckpt, prompt, options, words):
    engine = make_engine(tiny.ours(ckpt), pages=10)
    with pytest.raises(ArenoError, match=words):
        engine.submit(prompt, SamplingParams(**options))
    assert not engine.busy


def test_tokens_come_as_often_as_their_probability(backend):
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().repeat(1000, 1)
    evenly = [(index + 0.5) / 1000 for index in range(1000)]
    picks = sample(logits, [SamplingParams()] * 1000, evenly)
    assert Counter(token for token, *_ in picks) == {0: 500, 1: 300, 2: 150, 3: 50}


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1), (-1, 0.3), (-1, 0.97), (40, 0.6), (9999, 1)])
def test_top_k_and_top_p_keep_what_transformers_keeps(top_k, top_p):
    logits = 2 * torch.randn(1, 5000, generator=torch.Generator().manual_seed(0))
    expected = TopKLogitsWarper(top_k if top_k > 0 else 5000)(None, logits / 0.8)
    expected = TopPLogitsWarper(top_p)(None, expected)
    params = SamplingParams(temperature=0.8, top_k=top_k, top_p=top_p)
    ((token, logprob, kept),) = sample(logits, [params], [0.5])
    assert torch.equal(logits.isfinite(), expected.isfinite())
    assert logprob == pytest.approx(float(expected.log_softmax(-1)[0, token]), abs=1e-5)
    ids = expected[0].isfinite().nonzero()[:, 0].tolist()
    assert kept == len(ids) if len(ids) > sampler.MAX_KEPT_IDS else sorted(kept) == ids


@pytest.mark.parametrize("options", [{}, {"greedy": True}, {"top_p": 0.5}])
def test_broken_logits_are_an_error_and_not_a_token(backend, options):
    with pytest.raises(ArenoError, match="not finite"):
        sample(torch.tensor([[0.0, math.nan, 1.0]]), [SamplingParams(**options)], [0.1])
