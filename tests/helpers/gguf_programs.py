"""These helpers run llama.cpp and Ollama on loopback, and skip a test if they are not installed."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program} on the PATH; conda-forge has it")


@contextmanager
def _started(program, arguments, probe, **variables):
    """`{port}` stands for a free port on loopback."""
    require(program)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    command = [program, *arguments.format(port=port).split()]
    environment = {"PATH": os.environ["PATH"], "HOME": str(Path.cwd()), "OMP_NUM_THREADS": "1"}
    environment |= {name: value.format(port=port) for name, value in variables.items()}
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)
    with subprocess.Popen(command, env=environment) as process, client:
        try:
            while True:
                assert process.poll() is None, f"{program} did not start"
                with suppress(httpx.HTTPError):
                    client.get(probe).raise_for_status()
                    break
                time.sleep(0.1)
            yield client, environment
        finally:
            process.terminate()


@contextmanager
def llama_cpp(file, flags=""):
    arguments = f"-m {file} -t 1 -c 2048 -np 1 --offline --host 127.0.0.1 --port {{port}} {flags}"
    with _started("llama-server", arguments, "/health") as (client, _):
        yield client


@contextmanager
def ollama(folder):
    """The export in `folder` is its model `mine`."""
    variables = {"OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with _started("ollama", "serve", "/", **variables) as (client, environment):
        create = ["ollama", "create", "mine"]
        done = subprocess.run(create, cwd=folder, env=environment, capture_output=True, check=False)
        assert not done.returncode, done.stderr
        yield client


def ask_ollama(client, path, options=(), **body):
    options = {
        "temperature": 0,
        "num_thread": 1,
        "num_predict": 64,
        "num_ctx": 2048,
        **dict(options),
    }
    answer = client.post(path, json={"model": "mine", "stream": False, "options": options} | body)
    assert answer.is_success, answer.text
    return answer.json()


def tokens_in_llama_cpp(client, text):
    return client.post("/tokenize", json={"content": text}).json()["tokens"]


def token_count_in_ollama(client, text):
    answer = ask_ollama(client, "/api/generate", {"num_predict": 1}, prompt=text, raw=True)
    return answer["prompt_eval_count"]
