"""These helpers build a small engine, and run requests through it."""

import random
from dataclasses import replace

from areno.api import SamplingParams
from areno.batch.sequences import Draw
from areno.engine import sampler
from areno.engine.engine import Engine
from areno.engine.executor import Executor
from areno.engine.pages import PagePool
from areno.engine.request import NewRequest, Request, sampling_metadata
from areno.engine.scheduler import Scheduler

PROMPT = list(range(3, 40))


def make_engine(model, pages=200, page_size=4, max_running=16, max_batch_tokens=512, **options):
    return Engine(
        model,
        Executor(model),
        Scheduler(PagePool(pages, page_size), max_running, max_batch_tokens),
        **options,
    )


def captured_sizes(monkeypatch, graphs):
    """Returns a list that gets the batch size of each step that the class `graphs` captures."""
    sizes, capture = [], graphs.capture

    def counting(self, step):
        output, replay = capture(self, step)
        sizes.append(len(output))
        return output, replay

    monkeypatch.setattr(graphs, "capture", counting)
    return sizes


def finish(engine):
    results = {}
    while engine.busy:
        results |= {event.request_id: event.result for event in engine.step() if event.result}
    return results


def generate(engine, requests):
    ids = [engine.submit(prompt, params) for prompt, params in requests]
    results = finish(engine)
    return [results[request_id] for request_id in ids]


def sample(logits, params, uniforms):
    """Returns each row's token, log-prob and kept set."""
    requests = [Request(NewRequest(0, [0], each, 9), frozenset(), None) for each in params]
    metadata = replace(sampling_metadata(requests, 0, 0, False, False), uniforms=uniforms)
    output = sampler.read(sampler.sample(logits, metadata), metadata)
    kept = [output.draws.get(row, Draw()).kept for row in range(len(params))]
    return list(zip(output.tokens, output.logprobs, kept, strict=True))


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
