"""How long a short request takes beside a client that asks for much, and the server's memory.

The model is SmolLM2-135M, with its context raised to take a prompt of 32,768 tokens. `--against`
names a Python that has another version of AReno, which is then measured in the same run.
"""

import argparse
import json
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import urlsplit

import psutil
from huggingface_hub import snapshot_download

from grpo_work import MODEL

SHORT = {"max_tokens": 8, "ignore_eos": True, "temperature": 0}
ENDLESS = {"prompt": "Once upon a time", "n": 128, "max_tokens": 4000, "ignore_eos": True}
LOADS: dict[str, list[dict[str, Any]]] = {
    "alone": [],
    "a prompt of 32,768 tokens": [
        {"prompt": random.Random(0).choices(range(100, 40_000), k=32_768), "max_tokens": 1}
    ],
    "n=128": [ENDLESS],
    "8 streams of n=128, never read": [ENDLESS | {"stream": True}] * 8,
}
POST = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
HEAD_START_S, GIVE_UP_S, TRIES = 5, 20, 3


def short_request_seconds(url: str, number: int) -> float | str:
    body = json.dumps(SHORT | {"prompt": f"Question {number}: what is the capital of France?"})
    start = time.perf_counter()
    try:
        urllib.request.urlopen(f"{url}/completions", body.encode(), GIVE_UP_S).read()
    except urllib.error.HTTPError as error:
        return f"status {error.code}"
    except TimeoutError:
        return f"over {GIVE_UP_S} s"
    return time.perf_counter() - start


def measure(python: str, model: Path, load: list[dict[str, Any]]) -> str:
    command = [python, "-m", "areno", "serve", "--model-path", str(model), "--port", "0"]
    command += ["--device", "cpu", "--dtype", "bfloat16"]
    with ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(server.kill)
        url = server.stdout.readline().split()[-1]
        short_request_seconds(url, 0)
        for content in (json.dumps(body).encode() for body in load):
            head = f"{POST}Content-Length: {len(content)}"
            connection = socket.create_connection(("127.0.0.1", urlsplit(url).port))
            stack.enter_context(connection).sendall(f"{head}\r\n\r\n".encode() + content)
        time.sleep(HEAD_START_S * bool(load))
        times = []
        for number in range(1, TRIES + 1):
            if isinstance(seconds := short_request_seconds(url, number), str):
                return seconds
            times.append(seconds)
        return f"{median(times):.2f} s, {psutil.Process(server.pid).memory_info().rss / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="PYTHON")
    pythons = [sys.executable, *filter(None, [parser.parse_args().against])]
    with tempfile.TemporaryDirectory() as scratch:
        source = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
        model = Path(shutil.copytree(source, Path(scratch, "model")))
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 40_000}))
        for name, load in LOADS.items():
            print(
                name, *(measure(python, model, load) for python in pythons), sep=" | ", flush=True
            )


if __name__ == "__main__":
    main()
