"""A decode step beside what the hardware allows, for a served model and for one in training."""

import argparse
import random
from contextlib import closing
from statistics import median

import torch

import floors
from areno import ops
from areno.api import SamplingParams
from areno.checkpoint.source import Source
from areno.config import ArenoConfig, InferenceConfig
from areno.worker import Worker
from grpo_work import MODEL

PROMPT_TOKENS, STEPS = 96, 48


def step_seconds(worker: Worker, sequences: int) -> float:
    engine, params = worker.engine, SamplingParams(max_new_tokens=99, ignore_eos=True)
    prompts = (random.choices(range(300, 40_000), k=PROMPT_TOKENS) for _ in range(sequences))
    requests = [engine.submit(prompt, params) for prompt in prompts]
    while len(engine.step()) < sequences:
        pass
    seconds = median(floors.seconds("cpu", engine.step) for _ in range(STEPS))
    for request in requests:
        engine.abort(request)
    return seconds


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
        with closing(Worker(Source(MODEL), kind(runtime={"device": "cpu"}), None)) as worker:
            weights = list(worker.local.model.parameters())
            one = [(floors.bandwidth("cpu"), step_seconds(worker, 1)) for _ in rounds]
            many = [(gemm_ceiling(), step_seconds(worker, 32)) for _ in rounds]
            read, flops = sum(w.nbytes for w in weights), 2 * 32 * sum(w.numel() for w in weights)
        for count, work, unit, turns in ((1, read, "GB/s", one), (32, flops, "GFLOP/s", many)):
            limit, seconds = map(median, zip(*turns, strict=True))
            print(
                f"{name}, {count} sequences: {1000 * seconds:.1f} ms a step, "
                f"{work / seconds / 1e9:.0f} of {limit / 1e9:.0f} {unit} "
                f"({work / seconds / limit:.0%})",
                flush=True,
            )


if __name__ == "__main__":
    main()
