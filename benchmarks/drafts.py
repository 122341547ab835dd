"""Tokens a second with and without drafts, beside llama.cpp's server with its own."""

import argparse
import inspect
import json
import re
import textwrap
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from areno.api import SamplingParams
from areno.engine.engine import Engine
from areno.engine.executor import Executor
from areno.run.inference import inference_driver
from areno.trainer.drafting import add_drafter
from areno.trainer.worker import configured, new_scheduler
from grpo_work import LARGE_MODEL, MODEL
from serve import llama_cpp_url
from turns import in_turns

_TOPICS = "a lighthouse", "a lost key", "the first snow"


@dataclass(frozen=True)
class Work:
    batches: list[list[str]]  # the prompts of a batch are sent together
    new_tokens: int
    drafters: tuple[str, ...]
    temperature: float = 0


def works(gsm8k: Path, small: str) -> dict[str, Work]:
    questions = [json.loads(line)["question"] for line in gsm8k.read_text().splitlines()]
    # Shown a question, the model answers it and edits nothing. So these are only the statements.
    stories = (re.sub(r"[^.]*\?", "", " ".join(questions[at : at + 4])) for at in (40, 50, 60))
    typos = (each.replace(" the ", " teh ", 3) for each in stories)
    code = {
        "rename `predicate` to `wanted`": inspect.getsource(textwrap.indent),
        "rename `w` to `wrapper`": inspect.getsource(textwrap.shorten),
        "rename `margin` to `least`": inspect.getsource(inspect.cleandoc),
    }
    both = "ngram", small
    return {
        "editing text": Work(
            [[f"Correct the spelling. Reply only with the whole text.\n\n{t}"] for t in typos],
            128,
            ("ngram",),
        ),
        "editing code": Work(
            [[f"In this code, {k}. Reply with all the code.\n\n{v}"] for k, v in code.items()],
            128,
            ("ngram",),
        ),
        "GSM8K": Work([[each] for each in questions[:3]], 128, both),
        "stories": Work([[f"Write a story about {each}."] for each in _TOPICS], 64, both, 1),
        "32 clients": Work([questions[3:35]], 48, both),
    }


def llama_cpp_rate(url: str, prompts: list[list[list[int]]], work: Work) -> float:
    def ask(prompt: list[int]) -> int:
        body = {"prompt": prompt, "max_tokens": work.new_tokens, "temperature": work.temperature}
        body |= {"top_k": 0, "top_p": 1, "min_p": 0, "seed": 0}
        request = urllib.request.Request(f"{url}/completions", json.dumps(body).encode())
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["usage"]["completion_tokens"]

    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts[0])) as clients:
        tokens = sum(sum(clients.map(ask, batch)) for batch in prompts)
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--model", default=LARGE_MODEL)
    parser.add_argument("--drafter", default=MODEL)
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--only", nargs="+", metavar="WORK")
    parser.add_argument(
        "--llama-cpp",
        nargs="+",
        action="append",
        default=[],
        metavar=("COMMAND", "WORK"),
        help="'llama-server -m MODEL.gguf' with its flags, and the works to run. Repeatable",
    )
    args = parser.parse_args()
    runtime = {"device": "cpu", "quantize": args.quantize, "speculate": "none"}
    driver = inference_driver(args.model, "hf", runtime=runtime | {"max_cache_tokens": 8192})
    driver.start()
    model, plan, config = driver.local.model, driver.memory, driver.config

    def engine_with(name: str) -> Engine:
        engine = Engine(model, Executor(model), new_scheduler(plan, config), driver.source.eos_ids)
        own = config.model_copy(
            update={"runtime": config.runtime.model_copy(update={"speculate": name})}
        )
        add_drafter(configured(engine, plan, own), driver.source, own)
        return engine

    for title, work in works(args.gsm8k, args.drafter).items():
        if args.only and title not in args.only:
            continue
        # Each work starts new engines, so the time that they take to learn it is counted.
        engines = {name: engine_with(name) for name in ("none", *work.drafters)}
        params = SamplingParams(
            max_new_tokens=work.new_tokens, temperature=work.temperature, seed=0
        )
        prompts = [[*map(driver.chat.encode_prompt, batch)] for batch in work.batches]
        total, tokens = dict.fromkeys(engines, 0.0), 0
        for batch in prompts:
            requests = [(prompt, params, {"client": object()}) for prompt in batch]
            seconds, replies = in_turns({name: (each, requests) for name, each in engines.items()})
            assert all(own == replies["none"] for own in replies.values())
            total = {name: total[name] + seconds[name] for name in engines}
            tokens += sum(map(len, replies["none"]))
        for name, seconds in total.items():
            gain = total["none"] / seconds
            print(f"{title}, {name}: {tokens / seconds:.1f} tokens/s, {gain:.2f}x", flush=True)
        del engines
        for command in (command for command, *titles in args.llama_cpp if title in titles):
            with llama_cpp_url(command, len(prompts[0]), 512) as url:
                llama_cpp_rate(url, [[[100] * 8]], Work([], 2, ()))  # to warm up
                rate = llama_cpp_rate(url, prompts, work)
            print(f"{title}, {command}: {rate:.1f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
