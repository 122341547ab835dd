"""Serving speed at 1, 8 and 32 clients, beside llama.cpp's server or `transformers`' continuous
batching. Each client sends one request, and all start together."""

import argparse
import asyncio
import json
import random
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from statistics import median

import aiohttp

import harness
from floors import Floor
from grpo_work import MODEL

PROMPT_TOKENS, NEW_TOKENS = 96, 64
CLIENTS = (1, 8, 32)
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}

# Prompts -> for each, the seconds until its first token and until its last.
Side = Callable[[list[list[int]]], list[tuple[float, float]]]


def over_http(url: str) -> Side:
    async def ask(session: aiohttp.ClientSession, prompt: list[int]) -> tuple[float, float]:
        body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        start, times = time.perf_counter(), []
        async with session.post(f"{url}/completions", json=body | _STREAM) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter() - start)
                    last = line
        assert json.loads(last[6:])["usage"]["completion_tokens"] == NEW_TOKENS, last
        return times[0], times[-1]

    async def together(prompts: list[list[int]]) -> list[tuple[float, float]]:
        async with aiohttp.ClientSession() as session:
            return await asyncio.gather(*(ask(session, prompt) for prompt in prompts))

    return lambda prompts: asyncio.run(together(prompts))


@contextmanager
def areno(model: str, quantize: str) -> Iterator[Side]:
    command = [sys.executable, "-m", "areno", "serve", "--model-path", model, "--port", "0"]
    command += ["--device", "cpu", "--quantize", quantize]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield over_http(server.stdout.readline().split()[-1])
        finally:
            server.terminate()


@contextmanager
def llama_cpp(command: str) -> Iterator[Side]:
    with llama_cpp_url(command, max(CLIENTS), 256) as url:
        yield over_http(url)


@contextmanager
def llama_cpp_url(command: str, clients: int, tokens_each: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    slots = ["--parallel", clients, "--ctx-size", clients * tokens_each]
    # Its store of old prompts would only cost it time here.
    flags = ["--host", "127.0.0.1", "--port", port, *slots, "--cache-ram", 0, "--log-disable"]
    with subprocess.Popen([*shlex.split(command), *map(str, flags)]) as server:
        try:
            while not _is_up(f"http://127.0.0.1:{port}/health"):
                if server.poll() is not None:
                    sys.exit("llama.cpp's server did not start.")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def _is_up(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(url):
        return True
    return False


@contextmanager
def transformers_batching(checkpoint: str) -> Iterator[Side]:
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=harness.precisions()[1][-1])
    sampling = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    pages = max(CLIENTS) * (PROMPT_TOKENS + NEW_TOKENS) // 32 * 5 // 4  # the work, and a margin
    cache = ContinuousBatchingConfig(page_size=32, num_blocks=pages, max_batch_tokens=512)

    def generate(prompts: list[list[int]]) -> list[tuple[float, float]]:
        # It is started for each turn, so that its thread does not poll beside the other side.
        with model.continuous_batching_context_manager(
            generation_config=sampling, continuous_batching_config=cache
        ) as manager:
            start, first, last = time.perf_counter(), {}, {}
            for prompt in prompts:
                manager.add_request(prompt, streaming=True)
            while len(last) < len(prompts):
                output = manager.get_result(timeout=600)
                first.setdefault(output.request_id, time.perf_counter() - start)
                if output.is_finished():
                    assert len(output.generated_tokens) == NEW_TOKENS, output.error
                    last[output.request_id] = time.perf_counter() - start
        return [(first[name], last[name]) for name in last]

    yield generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--clients", type=int, nargs="+", choices=CLIENTS, default=CLIENTS)
    parser.add_argument("--quantize", nargs="+", default=["none"], help="AReno's formats")
    parser.add_argument(
        "--llama-cpp",
        action="append",
        metavar="COMMAND",
        help="'llama-server -m MODEL.gguf', with any flags. Repeatable. "
        "Without it, the peer is transformers",
    )
    args = parser.parse_args()
    draw, floor = random.Random(0), Floor.of(args.model)
    print(f"The floors are at a {floor}")
    with ExitStack() as stack:
        peers = {f"llama.cpp {n}": llama_cpp(c) for n, c in enumerate(args.llama_cpp or (), 1)}
        sides = {
            **{f"AReno, {name}": areno(args.model, name) for name in args.quantize},
            **(peers or {"transformers": transformers_batching(args.model)}),
        }
        sides = {name: stack.enter_context(side) for name, side in sides.items()}
        for side in sides.values():
            side([[100] * PROMPT_TOKENS])  # to warm up
        for clients in args.clients:
            turns = {name: [] for name in sides}
            for _ in range(args.rounds):
                # Random, so that no prefix is shared or cached.
                prompts = [
                    draw.choices(range(300, 40_000), k=PROMPT_TOKENS) for _ in range(clients)
                ]
                for name, side in sides.items():
                    turns[name].append(side(prompts))
            least = floor.forward(clients * PROMPT_TOKENS, clients)
            least += floor.decode(clients, NEW_TOKENS - 1, weight_bytes=2)
            print(f"{clients} clients, at the floor: {clients * NEW_TOKENS / least:.1f} tokens/s")
            for name, rounds in turns.items():
                rate = median(clients * NEW_TOKENS / max(end for _, end in r) for r in rounds)
                first = median(first for r in rounds for first, _ in r)
                each = median((end - first) / (NEW_TOKENS - 1) for r in rounds for first, end in r)
                print(
                    f"{clients} clients, {name}: {rate:.1f} tokens/s, first token after "
                    f"{first:.2f} s, then {1000 * each:.0f} ms a token",
                    flush=True,
                )


if __name__ == "__main__":
    main()
