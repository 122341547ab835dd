"""These helpers build a small engine, and run requests through it."""

import random

from areno.api import SamplingParams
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
