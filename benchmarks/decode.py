"""A decode step beside what the hardware allows, for a served model and for one in training."""

import argparse
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from statistics import median
from unittest.mock import patch

import torch

import floors
from areno import ops
from areno.api import SamplingParams
from areno.base.config import ArenoConfig, InferenceConfig
from areno.trainer.driver import Driver
from areno_kernels.cpu import native
from grpo_work import MODEL

PROMPT_TOKENS, STEPS = 96, 48


@contextmanager
def decoding(driver: Driver, sequences: int) -> Iterator[Callable[[], object]]:
    engine, params = driver.engine, SamplingParams(max_new_tokens=99, ignore_eos=True)
    prompts = (random.choices(range(300, 40_000), k=PROMPT_TOKENS) for _ in range(sequences))
    requests = [engine.submit(prompt, params) for prompt in prompts]
    while len(engine.step()) < sequences:
        pass
    yield engine.step
    for request in requests:
        engine.abort(request)


def step_seconds(driver: Driver, sequences: int) -> float:
    with decoding(driver, sequences) as step:
        return median(floors.seconds("cpu", step) for _ in range(STEPS))


def profile(driver: Driver, sequences: int) -> str:
    """Of a worker that decodes eagerly, so that each kernel is a call of its own."""
    spent, names = Counter(), []
    pack, run = native.library.pack, native.library.run

    def packing(name, arguments):
        names.append(name)
        return pack(name, arguments)

    def running(program):
        start = time.perf_counter()
        run(program)
        spent[names.pop()] += 1000 * (time.perf_counter() - start) / STEPS

    with (
        decoding(driver, sequences) as step,
        patch.multiple(native.library, pack=packing, run=running),
    ):
        for _ in range(STEPS):
            step()
    return ", ".join(f"{name} {milliseconds:.1f}" for name, milliseconds in spent.most_common())


@torch.inference_mode()
def gemm_ceiling() -> float:
    """The faster of torch's large product and ours."""
    a, b = torch.randn(2, 1536, 1536)
    ours = min(floors.seconds("cpu", lambda: ops.linear(a, b)) for _ in range(8))
    return max(floors.gemm("cpu", torch.float32), 2 * 1536**3 / ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = range(parser.parse_args().rounds)
    for name, kind in (("Served", InferenceConfig), ("In training", ArenoConfig)):
        with closing(Driver(MODEL, kind(runtime={"device": "cpu"}))) as driver:
            driver.start()
            weights = list(driver.local.model.parameters())
            one = [(floors.bandwidth("cpu"), step_seconds(driver, 1)) for _ in rounds]
            many = [(gemm_ceiling(), step_seconds(driver, 32)) for _ in rounds]
            read, flops = sum(w.nbytes for w in weights), 2 * 32 * sum(w.numel() for w in weights)
        for count, work, unit, turns in ((1, read, "GB/s", one), (32, flops, "GFLOP/s", many)):
            limit, seconds = map(median, zip(*turns, strict=True))
            print(
                f"{name}, {count} sequences: {1000 * seconds:.1f} ms a step, "
                f"{work / seconds / 1e9:.0f} of {limit / 1e9:.0f} {unit} "
                f"({work / seconds / limit:.0%})",
                flush=True,
            )
    eager = InferenceConfig(runtime={"device": "cpu", "eager_decode": True})
    with closing(Driver(MODEL, eager)) as driver:
        driver.start()
        for count in (1, 32):
            print(f"Served, {count} sequences, ms a step in each kernel: {profile(driver, count)}")


if __name__ == "__main__":
    main()
