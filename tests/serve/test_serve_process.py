"""`areno serve`, as a process of its own, serves real models, takes load, and stops cleanly."""

import asyncio
import random
import signal
import socket
import time
from collections import Counter

import aiohttp
import openai
import psutil
import pytest
import transformers

from helpers import tiny
from helpers.commands import areno, succeeds
from helpers.servers import metrics, server_process


@pytest.mark.slow
def test_smollm2s_greedy_reply_is_transformers(smollm):
    messages = [{"role": "user", "content": "Say hello in French, with an emoji."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = tiny.oracle(smollm).generate(**prompt, do_sample=False, max_new_tokens=32)
    with server_process("--model-path", smollm) as server:
        reply = server.client.chat.completions.create(
            model=smollm, messages=messages, temperature=0, max_tokens=32
        )
    assert reply.choices[0].message.content == tokenizer.decode(
        tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True
    )


def test_a_runs_adapter_is_served_with_its_system_prompt(project):
    succeeds("run recipe.toml --max-steps 3 --lora-rank 2 --system-prompt hi")
    succeeds("export out/final merged --merge")
    assert (
        "adapter of its own"
        in areno("serve --model-path out --lora-adapter-path out/final --port 0").output
    )
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.encode(
        "<|turn|>system\nhi<|end|>\n<|turn|>user\nq<|end|>\n<|turn|>assistant\n"
    )
    with server_process("--model-path", "out") as server:
        options = {
            "messages": [{"role": "user", "content": "q"}],
            "temperature": 0,
            "max_tokens": 1,
        }
        reply = server.client.chat.completions.create(model="m", logprobs=True, **options)
    oracle = tiny.oracle("merged")
    expected = tiny.oracle_logprobs(oracle, prompt + tiny.oracle_greedy(oracle, prompt, 1))[
        -1
    ].item()
    assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(expected, abs=1e-4)


async def many_clients(url, seed):
    draw = random.Random(seed)

    async def visit(session, number):
        body = {
            "prompt": "x" * draw.randint(1, 90) + str(number),
            "max_tokens": draw.randint(1, 120),
        }
        body |= {"stream": draw.random() < 0.5, "ignore_eos": True, "n": draw.choice([1, 1, 2])}
        if number % 10 == 1:
            body |= draw.choice([{"n": "many"}, {"prompt": [-1]}, {"prompt": {}}, {"stop": [""]}])
        leaves = number % 3 == 0
        try:
            async with asyncio.timeout(draw.random() * 0.5 if leaves else 300):
                async with session.post(
                    f"{url}/completions", json=body | ({"max_tokens": 300} if leaves else {})
                ) as reply:
                    assert b'"server_error"' not in await reply.read()
                    return reply.status
        except TimeoutError:
            assert leaves
            return "left"

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return Counter(await asyncio.gather(*(visit(session, number) for number in range(200))))


@pytest.mark.slow
def test_many_clients_leave_no_error_no_held_page_and_no_growth(byte_ckpt):
    with server_process("--model-path", byte_ckpt, "--max-cache-tokens", 2048) as server:
        sizes = []
        for seed in range(4):
            outcomes = asyncio.run(many_clients(server.url, seed))
            assert outcomes.keys() == {200, 400, "left"} and outcomes["left"] > 40
            deadline = time.monotonic() + 10
            while (now := metrics(server.url))[
                "areno_cache_pages_held",
            ] and time.monotonic() < deadline:
                time.sleep(0.05)
            assert now["areno_cache_pages_held",] == now["areno_sequences_waiting",] == 0
            sizes.append(psutil.Process(server.process.pid).memory_info().rss)
    assert now["areno_preemptions",] > 0
    assert {key[2] for key in now if key[0] == "areno_requests_total"} == {"200", "400", "499"}
    assert sizes[-1] < 1.02 * sizes[1]


def test_a_client_that_leaves_frees_its_cache_and_sigterm_drains(byte_ckpt):
    options = {"model": "m", "prompt": "x", "stream": True, "extra_body": {"ignore_eos": True}}
    with server_process("--model-path", byte_ckpt) as server:
        assert server.url.startswith("http://127.0.0.1:")
        # The client's types allow no null finish_reason, which OpenAI's own text chunks have too.
        lenient = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)
        with lenient.completions.create(**options, max_tokens=8000) as stream:
            next(stream)
        while (now := metrics(server.url))["areno_cache_pages_held",]:
            time.sleep(0.05)
        assert now["areno_tokens_total", "generated"] < 4000

        stream = lenient.completions.create(
            **options, max_tokens=3000, stream_options={"include_usage": True}
        )
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            for _ in range(100):
                lenient.completions.create(model="m", prompt="x", max_tokens=1)
        assert list(stream)[-1].usage.completion_tokens == 3000
        assert server.process.wait(30) == 0


def test_faults_show_before_the_weights_load(ckpt, no_weights):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "Cannot listen"
            in areno(f"serve --model-path {ckpt} --port {taken.getsockname()[1]}").output
        )
    assert (
        "Did you mean 'hermes'?"
        in areno(f"serve --model-path {ckpt} --port 0 --tool-parser herme").output
    )
