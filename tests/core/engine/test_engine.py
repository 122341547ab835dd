"""The engine generates what `transformers` does, under any load."""

import gc

import pytest

from areno.api import ArenoError, SamplingParams, Trainer
from areno.engine.engine import Engine
from helpers import tiny
from helpers.engines import PROMPT, finish, generate, make_engine, mixed_requests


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
    assert engine.scheduler.preemptions > 0
    assert engine.scheduler.pool.available == 18


def test_a_seeded_request_gets_the_same_bits_under_any_load(ckpt):
    model, requests = tiny.ours(ckpt), mixed_requests()
    alone = [generate(make_engine(model), [request])[0] for request in requests]
    assert generate(make_engine(model), requests) == alone
    assert generate(make_engine(model, 21, 3, 5, 6), requests) == alone


def test_cached_state_belongs_to_one_weight_version(ckpt):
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
    assert engine.scheduler.pool.available < 200
    for request_id in ids:
        engine.abort(request_id)
    assert (engine.busy, engine.step(), engine.scheduler.pool.available) == (False, [], 200)


def test_generation_stops_at_a_length_a_string_or_a_token(own_ckpt):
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


def test_a_request_that_does_not_stream_has_one_output_and_shares_its_draws(ckpt):
    model, params = tiny.ours(ckpt), SamplingParams(seed=0, ignore_eos=True)
    engine, outputs = make_engine(model), []
    engine.submit(PROMPT, params, streams=False)
    while engine.busy:
        outputs += engine.step()
    assert [output.result for output in outputs] == generate(make_engine(model), [(PROMPT, params)])
    assert len({id(draw) for draw in outputs[0].result.draws}) == 1


def test_no_full_collection_interrupts_a_rollout(ckpt, monkeypatch):
    generations, hoard, step, thresholds = [], [], Engine.step, gc.get_threshold()

    def hoarding(engine):
        hoard.append([[] for _ in range(100_000)])
        return step(engine)

    monkeypatch.setattr(Engine, "step", hoarding)
    with Trainer(1, ckpt) as trainer:
        gc.callbacks.append(lambda _, info: generations.append((len(hoard), info["generation"])))
        try:
            trainer.rollout_token_batch([PROMPT], 1, SamplingParams(ignore_eos=True))
        finally:
            gc.callbacks.pop()
    assert {generation for steps, generation in generations if 0 < steps < 15} == {0, 1}
    assert gc.get_threshold() == thresholds
