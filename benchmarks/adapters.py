"""Throughput and memory of 32 clients that share eight adapters, against one adapter for all."""

import argparse
import random
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch

from areno import Trainer
from areno.api import ArenoConfig, SamplingParams
from areno.plugin import InferenceModel
from areno_serve.adapters.modules import load_modules, open_modules
from areno_serve.settings import ServeConfig
from grpo_work import LARGE_MODEL
from serve import NEW_TOKENS, PROMPT_TOKENS
from turns import in_turns

ADAPTERS, CLIENTS = 8, 32


def save_adapters(model: str, folders: list[Path]) -> None:
    config = ArenoConfig(lora={"rank": 16}, runtime={"device": "cpu"})
    with Trainer(1, model, custom_config=config) as trainer, torch.no_grad():
        for folder in folders:
            for weight in trainer._driver.local.trained_weights():
                weight.normal_(std=0.01)
            trainer.save_checkpoint(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE_MODEL)
    parser.add_argument("--quantize", default="none")
    args = parser.parse_args()
    draw, process = random.Random(0), psutil.Process()
    prompts = [draw.choices(range(300, 40_000), k=PROMPT_TOKENS) for _ in range(CLIENTS)]
    params = SamplingParams(greedy=True, ignore_eos=True, max_new_tokens=NEW_TOKENS)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        save_adapters(args.model, folders := [Path(scratch, str(n)) for n in range(ADAPTERS)])
        given = {"model_path": args.model, "device": "cpu", "quantize": args.quantize}
        sides = {
            "one adapter": ServeConfig(**given, lora_adapter_path=folders[0]),
            "eight": ServeConfig(**given, lora_modules=[f"{f.name}={f}" for f in folders]),
        }
        work = {}
        for name, config in sides.items():
            before, modules = process.memory_info().rss, open_modules(config, "base")
            opened = InferenceModel(args.model, config, config.lora_adapter_path)
            engine = stack.enter_context(opened.loaded()).engine
            load_modules(opened, modules)
            print(f"{name}: {(process.memory_info().rss - before) / 1e9:.2f} GB to load")
            chosen = [{"adapter": 1 + n % ADAPTERS} if modules else {} for n in range(CLIENTS)]
            work[name] = engine, [(p, params, own) for p, own in zip(prompts, chosen, strict=True)]
        seconds, replies = in_turns(work)
    assert replies["eight"][::ADAPTERS] == replies["one adapter"][::ADAPTERS]
    for name, own in seconds.items():
        share = seconds["one adapter"] / own
        print(f"{name}: {CLIENTS * NEW_TOKENS / own:.1f} tokens/s, {share:.0%}")


if __name__ == "__main__":
    main()
