"""One side of host.py. It uses only names that the first release has too."""

import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from statistics import fmean
from typing import Any
from unittest.mock import patch

import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from areno import Trainer
from areno.api import ArenoConfig, SamplingParams, TrainSequence, grpo_loss_fn
from areno.engine.engine import Engine
from areno_models_common.decoder import Decoder

VOCAB, SAMPLES = 512, 8


@contextmanager
def opened(layers: int, device: str, runtime: dict[str, Any], **settings: Any) -> Iterator[Trainer]:
    """Opens a narrow Qwen3. A step's launches depend on its layers, and not on their width."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "vocab_size": VOCAB}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = Qwen3Config(num_hidden_layers=layers, **sizes, **heads)
    runtime = {"device": device, "dtype": "float32", "max_cache_tokens": 1024} | runtime
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        Qwen3ForCausalLM(config).save_pretrained(folder)
        with Trainer(1, folder, custom_config=ArenoConfig(runtime=runtime, **settings)) as trainer:
            yield trainer


def decode_steps(requests: int) -> list[float]:
    """Returns the seconds of each step in which all `requests` decode, with the model stubbed."""
    seconds, step, draw = [], Engine.step, random.Random(0)

    def timed(engine: Engine) -> Any:
        scheduler = getattr(engine, "scheduler", None) or engine.schedulers[0]
        engine.runs_ahead, scheduler.max_batch_tokens = True, 8192  # as on a GPU
        before, start = engine.computed_tokens, time.perf_counter()
        outputs = step(engine)
        if engine.computed_tokens - before == requests:
            seconds.append(time.perf_counter() - start)
        return outputs

    def sample(logits: torch.Tensor, _: torch.Tensor, uniform: torch.Tensor) -> Any:
        return (uniform * VOCAB).long(), -uniform.float()

    # With checkpointing, a CPU keeps no activations, and a GPU never does.
    runtime = {"max_cache_tokens": 1 << 20, "eager_decode": True, "activation_checkpointing": True}
    prompts = [draw.choices(range(VOCAB), k=1024) for _ in range(requests // SAMPLES)]
    with (
        patch.object(Engine, "step", timed),
        patch.object(Decoder, "forward", lambda _, forest, cache: torch.zeros(len(forest), 1)),
        patch.object(Decoder, "logits", lambda _, hidden: hidden),
        patch("areno.ops.sample", sample),
        opened(1, "cpu", runtime, max_running_prompts=requests) as trainer,
    ):
        params = SamplingParams(max_new_tokens=512, ignore_eos=True, seed=0)
        trainer.rollout_token_batch(prompts, SAMPLES, params)
    return seconds


def decode_time() -> dict[str, float]:
    found = {}
    for requests in (256, 1024):
        seconds = decode_steps(requests)
        found[f"Mean decode step of {requests} requests, in ms"] = 1e3 * fmean(seconds)
        found[f"Longest decode step of {requests} requests, in ms"] = 1e3 * max(seconds)
    return found


@contextmanager
def on_a_simulated_gpu() -> Iterator[tuple[list[Any], list[Any]]]:
    """Yields a list that grows with each launch, and one that grows with each captured graph."""
    simulated = import_module("gpu.simulated" if find_spec("gpu") else "helpers.simulated")
    launches, graphs, queue, graph = [], [], simulated.queue, simulated.Graph

    def counted(work: Any, inputs: Any) -> Any:
        if is_launch(work):
            launches.append(None)
        return queue(work, inputs)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(simulated, "queue", counted)
        patches.setattr(simulated, "Graph", lambda: graphs.append(graph()) or graphs[-1])
        with simulated.as_the_gpu(patches):
            yield launches, graphs


def is_launch(work: Any) -> bool:
    """Returns whether queued work runs on the device, unlike a view or an allocation."""
    name = getattr(work.func, "__name__", "")
    return not (getattr(work.func, "is_view", False) or "empty" in name or "view" in name)


def rollout(trainer: Trainer, **sampling: Any) -> list[TrainSequence]:
    params = SamplingParams(ignore_eos=True, **sampling)
    (result,) = trainer.rollout_token_batch([[3, 4, 5]], 2, params)
    return [TrainSequence.from_rollout(result.prompt_tokens, s, 1) for s in result.sequences]


def lora_launches() -> dict[str, float]:
    runtime = {"max_cache_tokens": 4096}  # long enough for split-KV, as in a small real batch
    with (
        on_a_simulated_gpu() as (_, graphs),
        opened(36, "cuda", runtime, lora={"rank": 16}) as ours,
    ):
        ours.rollout_token_batch([[3]], 1, SamplingParams(max_new_tokens=2, ignore_eos=True))
    launches = sum(is_launch(work) for work, _ in graphs[-1].log)
    return {"Launches in a LoRA decode step of Qwen3-8B's 36 layers": launches}


def captures() -> dict[str, float]:
    with on_a_simulated_gpu() as (_, graphs), opened(1, "cuda", {}) as trainer:
        for _ in range(10):
            trainer.train(rollout(trainer, max_new_tokens=3), grpo_loss_fn)
    return {"Graphs captured in 10 RL steps that decode two batch sizes": len(graphs)}


def top_p_launches() -> dict[str, float]:
    found = {}
    for tokens in (4, 16):
        with on_a_simulated_gpu() as (launches, _), opened(1, "cuda", {}) as trainer:
            rows = rollout(trainer, max_new_tokens=tokens, top_p=0.9)
            launches.clear()
            trainer.train(rows, grpo_loss_fn)
        found[f"Launches in a top-p update on {2 * tokens} tokens"] = len(launches)
    return found


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
